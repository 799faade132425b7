# The `deepedit` model of MONAI Label's radiology app, so that its checkpoints load and agree.
description: Abdominal organs in a CT shrunk to 128 voxels a side, corrected by clicks
modality: CT
labels:
  spleen: 1
  right kidney: 2
  left kidney: 3
  liver: 6
  stomach: 7
  aorta: 8
  inferior vena cava: 9
clicks: labels
click_sigma: 3
resize: true
roi_size: 128
intensity: [-175, 250]
all_in_gpu: auto
network:
  _target_: DynUNet
  kernel_size: [3, 3, 3, 3, 3, 3]
  strides: [1, 2, 2, 2, 2, [2, 2, 1]]
  upsample_kernel_size: [2, 2, 2, 2, [2, 2, 1]]
  res_block: true
  norm_name: instance
pretrained_file: radiology_deepedit_dynunet_multilabel.pt
