"""Run nnU-Net's predictor and export, in one process and without mirroring."""

import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

from benchmarks.peers.job import Job, serve
from benchmarks.peers.nnunet_plans import plans_for


def run(job: Job, network: torch.nn.Module) -> None:
    plans, configuration, dataset_json = plans_for(job)
    predictor = nnUNetPredictor(1 - job.overlap, use_mirroring=False, device=torch.device("cpu"), allow_tqdm=False)
    predictor.manual_initialization(network, plans, configuration, [network.state_dict()], dataset_json, "", None)
    voxels, properties = plans.image_reader_writer_class().read_images([job.scan])
    predictor.predict_single_npy_array(voxels, properties, None, job.mask.removesuffix(".nii.gz"))


if __name__ == "__main__":
    serve(run)
