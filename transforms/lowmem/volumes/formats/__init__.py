"""Each file format has a module here, and a line in `registry`. DICOM has a package of its own."""
