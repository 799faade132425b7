"""Write unusual NIfTI, Analyze, NRRD and MetaImage headers that ITK can read."""

import gzip
import zlib

import nibabel as nib
import numpy as np

from tests.support.helpers import blobs, random_affine

VOXELS = blobs((4, 5, 6))


RAW = VOXELS.T.tobytes()


TEXT = "\n".join(" ".join(map(str, row)) for row in VOXELS.T.reshape(-1, 4)).encode() + b"\n"


FLAWS = [
    ("pixdim", 1, [-1.5, 0, np.nan]),
    ("pixdim", 3, [-2, 0]),
    ("pixdim", 0, [0, 2, -0.5]),
    ("quatern_b", (), [1.00001, np.nan]),
    ("qoffset_x", (), [np.nan]),
    ("qform_code", (), [-1, 5, 9]),
    ("sform_code", (), [-1, 5, 9]),
    ("xyzt_units", (), [0, 1, 3, 10]),
    ("scl_slope", (), [0, np.nan, np.inf, -1, 1e-20]),
    ("scl_inter", (), [np.nan, np.inf, -1024]),
    ("bitpix", (), [0]),
    ("dim", slice(4, 8), [0]),
]


def flawed_nifti(path, seed):
    random = np.random.default_rng(seed)
    header, affine = nib.Nifti1Header(), random_affine(random)
    header.set_data_shape(VOXELS.shape)
    header.set_data_dtype(VOXELS.dtype)
    header.set_data_offset(352)
    header.set_qform(affine, int(random.choice([1, 1, 2])))
    header.set_sform(random_affine(random) if seed % 5 == 0 else affine, int(random.choice([0, 1, 2])))
    for name, place, values in (FLAWS[seed % len(FLAWS)], FLAWS[random.integers(len(FLAWS))]):
        header[name][place] = random.choice(values)
    path.write_bytes(header.binaryblock + bytes(4) + RAW)
    return path


def write_analyze(path, orient, order):
    header = nib.Spm99AnalyzeHeader(endianness=order)
    header["orient"], header["scl_slope"] = bytes([orient]), orient % 3
    nib.save(nib.AnalyzeImage(VOXELS, np.diag([1, 2, 3, 1]), header, dtype=f"{order}i2"), path)
    return path


def write_header(path, fields, body, lines=(), separator=": "):
    text = "".join(f"{name}{separator}{value}\n" for name, value in fields.items() if value is not None)
    path.write_bytes("".join(lines).encode() + text.encode() + body)
    return path


def write_nrrd(path, changes, body=RAW):
    fields = {"type": "short", "dimension": 3, "space": "LPS", "space dimension": None, "sizes": "4 5 6"}
    fields |= {"space directions": "(0,1,0) (2,0,0) (0,0.5,3)", "space origin": "(7,8,9)"}
    fields |= {"endian": "little", "encoding": "raw"}
    return write_header(path, fields | changes, b"\n" + body, ["NRRD0005\n", "# a comment: with a colon\n"])


NO_SPACE = {"space": None, "space directions": None, "space origin": None}


NRRDS = {
    "capitals": ({"type": "Signed Short Int", "endian": "BIG", "encoding": "RAW"}, VOXELS.T.astype(">i2").tobytes()),
    "spaces in vectors": ({"space directions": "( 0, 1, 0 )\t(2 ,0,0) (0,.5,3e0)", "space origin": "(7, 8, 9)"}, RAW),
    "RAS": ({"space": "Right-Anterior-Superior"}, RAW),
    "LAS": ({"space": "left anterior superior"}, RAW),
    "scanner": ({"space": "scanner-xyz"}, RAW),
    "right-handed": ({"space": "3D-right-handed"}, RAW),
    "no named space": ({"space": None, "space dimension": 3}, RAW),
    "no origin": ({"space origin": None}, RAW),
    "units": ({"space units": '"millimeters" "Millimetre" ""', "kinds": "space space space"}, RAW),
    "keys": ({"content": "a:=b", "ITK_InputFilterName:=a": "b"}, RAW),
    "cells": (NO_SPACE | {"spacings": "1 2 3", "axis mins": "4 5 6", "centers": "cell cell cell"}, RAW),
    "nodes": (NO_SPACE | {"spacings": "1 -2 3", "axismins": "4 5 6", "centerings": "node node node"}, RAW),
    "gzip with a tail": ({"encoding": "GZ"}, gzip.compress(RAW) + b"\n"),
    "gzip from its end": ({"encoding": "gzip", "byte skip": -1}, gzip.compress(b"a header" + RAW)),
    "an extent": (NO_SPACE | {"axis mins": "0 0 1", "axis maxs": "2 10 19", "centers": "cell cell cell"}, RAW),
    "text": ({"encoding": "ASCII"}, TEXT),
    "hex": ({"encoding": "hex"}, RAW.hex("\n", 35).upper().encode()),
}


def write_metaimage(path, changes, body=RAW, data="LOCAL", separator=" = "):
    fields = {"NDims": 3, "DimSize": "4 5 6", "ElementType": "MET_SHORT", "BinaryData": "True"}
    fields |= {"ElementSpacing": "1 2 3", "Offset": "7 8 9", "TransformMatrix": "0 1 0 0 0 1 1 0 0"}
    return write_header(path, fields | changes | {"ElementDataFile": data}, body, separator=separator)


METAIMAGES = {
    "no spacing": ({"ElementSpacing": None}, RAW),
    "sizes for spacing": ({"ElementSpacing": None, "ElementSize": "3 2 1"}, RAW),
    "both": ({"ElementSize": "3 2 1"}, RAW),
    "a negative spacing": ({"ElementSpacing": "1 -2 3"}, RAW),
    "other names": (
        {"Offset": None, "Position": "1 2 3", "TransformMatrix": None, "Rotation": "0 0 1 1 0 0 0 1 0"},
        RAW,
    ),
    "two origins": ({"Origin": "1 2 3"}, RAW),
    "letters only": ({"TransformMatrix": None, "AnatomicalOrientation": "LPI"}, RAW),
    "big": ({"ElementByteOrderMSB": "true"}, VOXELS.T.astype(">i2").tobytes()),
    "long": ({"ElementType": "MET_LONG"}, VOXELS.T.astype("<i4").tobytes()),
    "packed": ({"CompressedData": "true", "CompressedDataSize": len(zlib.compress(RAW))}, zlib.compress(RAW)),
    "text": ({"BinaryData": "False"}, TEXT),
}
