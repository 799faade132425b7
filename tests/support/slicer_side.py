"""Do what the MONAI Label module does in Slicer, with Slicer's own libraries.

This runs in Slicer's environment. It takes calls of `Slicer`'s methods on standard input, as lines of JSON.
"""

import json
import os
import sys

import numpy as np
import slicer
import vtk
from slicer.util import arrayFromVolume, arrayFromVTKMatrix

AS_LABEL_MAP, SINGLE_FILE = 1, 4
NOT_SUBMITTED = ("background", "foreground_scribbles", "background_scribbles")


def id_list(names):
    ids = vtk.vtkStringArray()
    for name in names:
        ids.InsertNextValue(name)
    return ids


class Slicer:
    def __init__(self):
        self.scene = slicer.vtkMRMLScene()
        self.volumes, self.logic = slicer.vtkSlicerVolumesLogic(), slicer.vtkSlicerSegmentationsModuleLogic()
        for logic in (self.volumes, self.logic):
            logic.SetMRMLScene(self.scene)

    def open(self, path, labels=()):
        """Return the matrix from voxels to RAS, or None if Slicer cannot read the file."""
        self.volume = self.volumes.AddArchetypeVolume(path, "scan", SINGLE_FILE)
        if not self.volume:
            return None
        self.node = self.scene.AddNewNodeByClass("vtkMRMLSegmentationNode")
        self.node.SetReferenceImageGeometryParameterFromVolumeNode(self.volume)
        self.segments = self.node.GetSegmentation()
        for name in labels:
            self.add(name)
        matrix = vtk.vtkMatrix4x4()
        self.volume.GetIJKToRASMatrix(matrix)
        self.to_world = arrayFromVTKMatrix(matrix)
        return self.to_world.tolist()

    def add(self, name):
        self.segments.AddEmptySegment(name, name)

    def remove(self, name):
        self.segments.RemoveSegment(name)

    def rename(self, name, new_name):
        self.segments.GetSegment(name).SetName(new_name)

    def move(self, name, position):
        self.segments.SetSegmentIndex(name, position)

    def import_result(self, path, label_names):
        mask = self.volumes.AddArchetypeVolume(path, "mask", SINGLE_FILE | AS_LABEL_MAP)
        assert self.logic.ImportLabelmapToSegmentationNode(
            mask, self.node, id_list(sorted(label_names, key=label_names.get))
        )

    def import_layers(self, path):
        """Take a .seg.nrrd result, as the module does when that is its file extension. Return the segments' ids."""
        loaded = self.logic.LoadSegmentationFromFile(path, False)
        self.segments.DeepCopy(loaded.GetSegmentation())
        self.node.SetReferenceImageGeometryParameterFromVolumeNode(self.volume)
        self.scene.RemoveNode(loaded)
        return list(self.segments.GetSegmentIDs())

    def load_segmentation(self, path):
        """Load a segmentation file, and map its segments' names to the ids that `describe` takes."""
        self.node = self.logic.LoadSegmentationFromFile(path, False)
        self.segments = self.node.GetSegmentation()
        return {self.segments.GetSegment(each).GetName(): each for each in self.segments.GetSegmentIDs()}

    def paint(self, name, centre, radius, erase=False):
        """Paint a ball, given in RAS mm. Other segments stay as they are, as when overlap is allowed."""
        labelmap = self._labelmap([name])
        voxels = arrayFromVolume(labelmap)
        voxels[np.linalg.norm(self._positions() - centre, axis=-1) < radius] = not erase
        labelmap.GetImageData().Modified()
        self.segments.SeparateSegmentLabelmap(name)
        assert self.logic.ImportLabelmapToSegmentationNode(labelmap, self.node, id_list([name]))

    def save(self, path):
        """Write the label file of a Submit, and return its `label_info`."""
        names = {each: self.segments.GetSegment(each).GetName() for each in self.segments.GetSegmentIDs()}
        kept = {each: name for each, name in names.items() if name not in NOT_SUBMITTED}
        node = self.node if path.endswith(".seg.nrrd") else self._labelmap(kept)
        node.AddDefaultStorageNode()
        storage = node.GetStorageNode()
        storage.SetFileName(path)
        if node is self.node:
            storage.SetCropToMinimumExtent(True)
        assert storage.WriteData(node)
        return [{"name": name, "idx": list(names).index(each) + 1} for each, name in kept.items()]

    def describe(self, name):
        """Return a segment's voxel count, centre in RAS mm and median brightness, as Slicer lays it on the scan."""
        inside = arrayFromVolume(self._labelmap([name])) > 0
        if not inside.any():
            return [0, None, None]
        centre = self._positions()[inside].mean(axis=0)
        return [int(inside.sum()), centre.tolist(), float(np.median(arrayFromVolume(self.volume)[inside]))]

    def _labelmap(self, names):
        labelmap = self.scene.AddNewNodeByClass("vtkMRMLLabelMapVolumeNode")
        assert self.logic.ExportSegmentsToLabelmapNode(self.node, id_list(names), labelmap, self.volume)
        return labelmap

    def _positions(self):
        indices = np.moveaxis(np.indices(arrayFromVolume(self.volume).shape)[::-1], 0, -1)
        return indices @ self.to_world[:3, :3].T + self.to_world[:3, 3]


if __name__ == "__main__":
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # VTK prints there too
    session = Slicer()
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(session, method)(*arguments)), file=replies, flush=True)
