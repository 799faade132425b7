"""Run the server of `lowmem serve`. MONAI Label takes this folder for the app's, and only reads it."""

APP_DIR = "LOWMEM_APP_DIR"  # this variable names the user's folder, which holds model/ and models/
