"""Answer MONAI Label's questions about a studies folder from its catalog, without taking a lock."""

import copy
import io
import json
from pathlib import Path
from typing import Any

from monailabel.interfaces.datastore import Datastore

from lowmem_app.datastore.catalog import Catalog, strategy_offers
from lowmem_app.datastore.pairing import FINAL, Scan
from lowmem_app.utils.params import as_strict_json


class ReadOnlyStudies(Datastore):
    """This half of the datastore only reads. An id may be in either Unicode form, and a tag may be an enum."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog, self.folder = catalog, catalog.folder

    def label_folder(self, tag: str) -> Path:
        return self.catalog.file_index.folder(tag_name(tag))

    def scans(self) -> dict[str, Path]:
        """Return the scans' paths by the names under which `lowmem` pairs them with their labels."""
        return {name: scan.path for name, scan in self.catalog.scans.copy().items()}

    def holds(self, path: Path) -> bool:
        """Tell from its text alone whether an absolute path lies in the studies folder."""
        return any(map(path.is_relative_to, (self.folder.absolute(), self.catalog.root))) and ".." not in path.parts

    def name(self) -> str:
        return self.catalog.records.properties["name"]

    def description(self) -> str:
        return self.catalog.records.properties["description"]

    def status(self) -> dict[str, Any]:
        catalog = self.catalog
        return {"total": len(catalog.scans), "completed": len(catalog.labelled), "label_tags": dict(catalog.tags)}

    def json(self) -> dict[str, Any]:
        return json.loads(self.records_as_json())

    def records_as_json(self) -> bytes:
        return self.catalog.records.as_json()

    def list_images(self) -> list[str]:
        return [scan.id for scan in self._scans()]

    def get_labeled_images(self, label_tag: Any = None, labels: Any = None) -> list[str]:
        return list(self.catalog.labelled)

    def get_unlabeled_images(self, label_tag: Any = None, labels: Any = None) -> list[str]:
        return list(self.catalog.unlabelled)

    def datalist(self) -> list[dict[str, Any]]:
        labelled = (scan for scan in self._scans() if FINAL in scan.labels)
        return [{"image": str(scan.path), "label": str(scan.labels[FINAL])} for scan in labelled]

    def get_image_uri(self, image_id: str) -> str:
        """Return what `open_volume` takes. If a folder holds several DICOM series, that is no path on the disk."""
        return str(scan.path) if (scan := self.catalog.find(image_id)) else ""

    def get_image(self, image_id: str, params: Any = None) -> io.BytesIO | None:
        scan = self.catalog.find(image_id)
        return io.BytesIO(scan.path.read_bytes()) if scan and scan.is_one_file else None

    def get_image_info(self, image_id: str) -> dict[str, Any]:
        """Return a scan's info. Slicer opens its `path` if it has one, and otherwise saves the download as `name`."""
        if not (scan := self.catalog.find(image_id)):
            return {}
        download_name = scan.id + (scan.extension.lower() if scan.is_one_file else ".nrrd")
        info = copy.deepcopy(scan.info | {"name": download_name, "path": str(scan.path)})
        if "strategy" in info:
            info["strategy"] = strategy_offers(info)
        # Asked for a.nii.gz, ITK reads the voxels of an a.nii beside it.
        if scan.namesakes or not scan.is_one_file or info["path"] != as_strict_json(info["path"]):
            del info["path"]
        return info

    def get_labels_by_image_id(self, image_id: str) -> dict[str, str]:
        return dict.fromkeys(scan.labels, scan.id) if (scan := self.catalog.find(image_id)) else {}

    def get_label_by_image_id(self, image_id: str, tag: str) -> str:
        return self.get_labels_by_image_id(image_id).get(tag_name(tag), "")

    def get_label_uri(self, label_id: str, label_tag: str) -> str:
        return str(scan.labels.get(tag_name(label_tag), "")) if (scan := self.catalog.find(label_id)) else ""

    def get_label(self, label_id: str, label_tag: str, params: Any = None) -> io.BytesIO | None:
        return io.BytesIO(Path(path).read_bytes()) if (path := self.get_label_uri(label_id, label_tag)) else None

    def get_label_info(self, label_id: str, label_tag: str) -> dict[str, Any]:
        labels = scan.record["labels"] if (scan := self.catalog.find(label_id)) else {}
        return copy.deepcopy(labels.get(tag_name(label_tag), {}).get("info", {}))

    def _scans(self) -> list[Scan]:
        return list(self.catalog.scans.values())


def tag_name(tag: Any) -> str:
    return getattr(tag, "value", tag) or FINAL
