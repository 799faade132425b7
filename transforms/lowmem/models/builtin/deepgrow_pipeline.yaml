description: One organ in CT, from clicks, found in 3D and then refined slice by slice
stages: [deepgrow_3d, deepgrow_2d]
largest_cc: true
