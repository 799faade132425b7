# The `sw_fastedit` model of MONAI Label's radiology app, so that its checkpoints load and agree.
description: Tumours in PET, corrected by clicks
labels: [tumor]
clicks: labels
click_sigma: 1
click_shape: scan_ball
spacing: [2.03642011, 2.03642011, 3.0]
roi_size: 128
overlap: 0.25
blending: gaussian
padding: zero
intensity: [0.05, 99.95, percentiles]
network:
  _target_: DynUNet
  kernel_size: [3, 3, 3, 3, 3, 3]
  strides: [1, 2, 2, 2, 2, [2, 2, 1]]
  upsample_kernel_size: [2, 2, 2, 2, [2, 2, 1]]
  res_block: true
  norm_name: instance
pretrained_file: radiology_segmentation_sw_fastedit_pet.pt
