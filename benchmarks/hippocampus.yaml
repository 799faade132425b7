# For Task04 of the Medical Segmentation Decathlon, on a CPU.
labels: [anterior, posterior]
spacing: 1
roi_size: [40, 56, 40]
intensity: zscore
network: {_target_: SegResNet, init_filters: 8, blocks_down: [1, 2, 2], blocks_up: [1, 1]}
val_split: 0.05
val_interval: 3
max_minutes: 4
