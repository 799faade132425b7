"""Serve scans and labels from a studies folder (`edits.Studies`) or from a DICOMweb archive (`dicomweb`)."""
