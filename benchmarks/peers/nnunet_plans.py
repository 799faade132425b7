"""Express a job as nnU-Net's plans. They name its torch resampler, which is much faster than its default."""

from typing import Any

from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from benchmarks.peers.job import Job


def plans_for(job: Job) -> tuple[Any, Any, dict[str, Any]]:
    """Return the plans, their one configuration, and the content of nnU-Net's `dataset.json`."""
    configuration: dict[str, Any] = {
        "preprocessor_name": "DefaultPreprocessor",
        "patch_size": [job.patch_side] * 3,
        "spacing": [job.spacing_mm] * 3,
        "normalization_schemes": ["ZScoreNormalization"],
        "use_mask_for_norm": [False],
        "architecture": {},
    }
    for kind in ("data", "seg", "probabilities"):
        configuration[f"resampling_fn_{kind}"] = "resample_torch_fornnunet"
        configuration[f"resampling_fn_{kind}_kwargs"] = {"is_seg": kind == "seg", "force_separate_z": False}
    plans = PlansManager(
        {
            "configurations": {"3d_fullres": configuration},
            "image_reader_writer": "SimpleITKIO",
            "transpose_forward": [0, 1, 2],
            "transpose_backward": [0, 1, 2],
            "foreground_intensity_properties_per_channel": {"0": {}},
        }
    )
    labels = {"background": 0} | {f"label_{number}": number for number in range(1, job.classes)}
    dataset_json = {"labels": labels, "channel_names": {"0": "CT"}, "file_ending": ".nii.gz"}
    return plans, plans.get_configuration("3d_fullres"), dataset_json
