"""Find labelled scans, split them, and draw augmented patches from them."""
