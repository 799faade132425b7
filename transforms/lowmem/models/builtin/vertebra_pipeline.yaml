description: Each vertebra in CT, found roughly and then segmented one by one
stages: [localization_spine, localization_vertebra, segmentation_vertebra]
