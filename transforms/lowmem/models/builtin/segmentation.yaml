# The `segmentation` model of MONAI Label's radiology app, so that its checkpoints load and agree.
description: Abdominal and thoracic organs in CT
modality: CT
labels:
  spleen: 1
  kidney_right: 2
  kidney_left: 3
  gallbladder: 4
  liver: 5
  stomach: 6
  aorta: 7
  inferior_vena_cava: 8
  portal_vein_and_splenic_vein: 9
  pancreas: 10
  adrenal_gland_right: 11
  adrenal_gland_left: 12
  lung_upper_lobe_left: 13
  lung_lower_lobe_left: 14
  lung_upper_lobe_right: 15
  lung_middle_lobe_right: 16
  lung_lower_lobe_right: 17
  esophagus: 42
  trachea: 43
  heart_myocardium: 44
  heart_atrium_left: 45
  heart_ventricle_left: 46
  heart_atrium_right: 47
  heart_ventricle_right: 48
  pulmonary_artery: 49
spacing: [1.5, 1.5, 1.5]
roi_size: [96, 96, 96]
overlap: 0.4
intensity: radiology
network:
  _target_: SegResNet
  init_filters: 32
  blocks_down: [1, 2, 2, 4]
  blocks_up: [1, 1, 1]
  dropout_prob: 0.2
pretrained_file: radiology_segmentation_segresnet_multilabel.pt
