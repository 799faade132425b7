# The `segmentation_spleen` model of MONAI Label's radiology app, so that its checkpoints load and agree.
description: The spleen in CT
modality: CT
labels: [spleen]
spacing: [1.0, 1.0, 1.0]
roi_size: [160, 160, 160]
overlap: 0.25
blending: constant
padding: zero
intensity: [-57, 164, stretch]
largest_cc: true
network:
  _target_: UNet
  channels: [16, 32, 64, 128, 256]
  strides: [2, 2, 2, 2]
  num_res_units: 2
  norm: batch
pretrained_file: radiology_segmentation_unet_spleen_total_seg.pt
