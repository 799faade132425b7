# What the radiology app's `deepedit` is under `--conf network unetr`.
extends: deepedit
description: Abdominal organs in a CT shrunk to 128 voxels a side, corrected by clicks
modality: CT
network:
  _target_: UNETR
  feature_size: 64
  hidden_size: 1536
  mlp_dim: 3072
  num_heads: 48
  proj_type: conv
learning_rate: 0.0003
pretrained_file: radiology_deepedit_unetr_multilabel.pt
