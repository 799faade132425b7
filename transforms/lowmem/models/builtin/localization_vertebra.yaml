# The `localization_vertebra` model of MONAI Label's radiology app, so that its checkpoints load and agree.
description: Each vertebra in CT, roughly
modality: CT
labels: [C1, C2, C3, C4, C5, C6, C7,
         Th1, Th2, Th3, Th4, Th5, Th6, Th7, Th8, Th9, Th10, Th11, Th12,
         L1, L2, L3, L4, L5]
axes: file
spacing: 1.3
roi_size: 96
intensity: [-1000, 1900, smooth, stretch]
largest_cc: true
network:
  _target_: SegResNet
  init_filters: 32
  blocks_down: [1, 2, 2, 4]
  blocks_up: [1, 1, 1]
  dropout_prob: 0.2
pretrained_file: radiology_segmentation_segresnet_localization_vertebra.pt
