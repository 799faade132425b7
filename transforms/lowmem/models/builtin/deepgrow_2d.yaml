# The `deepgrow_2d` model of MONAI Label's radiology app, so that its checkpoints load and agree.
extends: deepgrow_3d
description: One organ in one slice of a CT, from clicks inside and outside it
modality: CT
crop: [1, 256, 256]
roi_size: [1, 256, 256]
network: {spatial_dims: 2}
batch_size: 16
learning_rate: 0.0003
pretrained_file: radiology_deepgrow_2d_bunet.pt
