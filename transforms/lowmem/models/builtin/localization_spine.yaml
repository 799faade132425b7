# The `localization_spine` model of MONAI Label's radiology app, so that its checkpoints load and agree.
extends: localization_vertebra
description: The spine in CT, as one label
modality: CT
restoring: nearest
merged: spine
pretrained_file: radiology_segmentation_segresnet_localization_spine.pt
