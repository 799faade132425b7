# The `deepgrow_3d` model of MONAI Label's radiology app, so that its checkpoints load and agree.
description: One organ in CT, from clicks inside and outside it
modality: CT
labels: [spleen, right kidney, left kidney, liver, stomach, aorta, inferior vena cava]
clicks: object
axes: slices
spacing: 1.0
crop: [0, 256, 256]
roi_size: [128, 192, 192]
intensity: [208, 596, unclipped]
network:
  _target_: BasicUNet
  features: [32, 64, 128, 256, 512, 32]
  out_channels: 1
pretrained_file: radiology_deepgrow_3d_bunet.pt
