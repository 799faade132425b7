from lowmem.inference.run import mask_slabs as mask_slabs
