"""Read DICOM: `headers` turns files into frames, `stacks` sorts those, `series` names them and `reader` opens one."""
