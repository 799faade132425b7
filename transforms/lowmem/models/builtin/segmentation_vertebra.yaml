# The `segmentation_vertebra` model of MONAI Label's radiology app, so that its checkpoints load and agree.
extends: localization_vertebra
description: One vertebra in CT, from a click in its centre
modality: CT
clicks: centre
click_sigma: 1.6
spacing: 1.0
crop: [96, 96, 64]
roi_size: [128, 128, 96]
pretrained_file: radiology_segmentation_segresnet_vertebra.pt
