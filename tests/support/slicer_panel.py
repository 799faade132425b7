"""Run the MONAILabel module that comes with MONAI Label, unchanged, on stand-ins for Qt and for Slicer's application.

The stand-ins keep what the module shows. A mask that it imports goes on to Slicer's own libraries, in `slicer_side.py`.
"""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

SOURCE = Path(sys.prefix) / "monailabel" / "plugins" / "slicer" / "MONAILabel"


class Control:
    """This stands for any widget. It has items, a value and a tooltip, and ignores all other calls."""

    def __init__(self, text=""):
        self.items, self.currentIndex, self.value, self.tooltip, self.shown = [], -1, 0, "", text
        self.item_tooltips = {}

    def __getattr__(self, name):
        return MagicMock()

    count = property(lambda self: len(self.items))
    currentText = property(lambda self: self.items[self.currentIndex] if self.currentIndex >= 0 else "")

    def addItem(self, text, *_):
        self.items.append(text)
        self.currentIndex = max(self.currentIndex, 0)

    def clear(self):
        self.items, self.currentIndex = [], -1

    def findText(self, text):
        return self.items.index(text) if text in self.items else -1

    def itemText(self, index):
        return self.items[index] if index < self.count else ""

    def setCurrentIndex(self, index):
        self.currentIndex = index if index < self.count else -1

    def setItemData(self, index, text, _role):
        self.item_tooltips[self.items[index]] = text

    def setToolTip(self, text):
        self.tooltip = text

    def setValue(self, value):
        self.value = value

    def text(self):
        return self.shown


class CheckBox(Control):
    def setChecked(self, checked):
        self.checked = checked


class Table(Control):
    def clear(self):
        self.rowCount, self.cells, self.widgets = 0, {}, {}

    def setRowCount(self, count):
        self.rowCount = count

    def setItem(self, row, column, item):
        self.cells[row, column] = item

    def item(self, row, column):
        return self.cells.get((row, column))

    def setCellWidget(self, row, column, widget):
        self.widgets[row, column] = widget

    def cellWidget(self, row, column):
        return self.widgets[row, column]


class Controls:
    def __getattr__(self, name):
        setattr(self, name, control := Control())
        return control


class Names(list):
    InsertNextValue = list.append


class Base:
    def __init__(self, *_):
        pass

    resourcePath = None


class Panel:
    """This is the module's panel, connected to the server at `url`. `slicer` calls the methods of `slicer_side.py`."""

    def __init__(self, url, folder, slicer):
        self.dialogs, self.masks_imported = [], 0

        def import_mask(path, _node, names):
            slicer("import_result", path, {name: number for number, name in enumerate(names)})
            self.masks_imported += 1

        app = MagicMock()
        app.util.settingsValue = lambda _key, default, **_: default
        app.util.errorDisplay = app.util.warningDisplay = lambda text, **_: self.dialogs.append(text)
        app.mrmlScene.GetFirstNodeByClass.return_value = None
        app.modules.segmentations.logic().ImportLabelmapToSegmentationNode = import_mask
        module = _load(app)
        folder.mkdir()
        self.widget = widget = module["MONAILabelWidget"]()
        widget.logic = module["MONAILabelLogic"](str(folder))
        widget.ui = self.ui = Controls()
        widget._parameterNode = MagicMock(GetParameter=lambda _: "")
        widget.saveServerUrl = widget.createPointListNode = lambda *_: (MagicMock(), [])
        self.ui.configTable = Table()
        self.ui.configTable.clear()
        self.ui.serverComboBox.addItem(url)
        for section in ("infer", "train"):
            self.ui.optionsSection.addItem(section)
        widget.onClickFetchInfo()

    def open(self, scan):
        self.widget.current_sample, self.widget._segmentNode = {"id": scan}, MagicMock()
        self.widget._segmentNode.GetSegmentation().GetNumberOfSegments.return_value = 0

    def set_options(self, section, **options):
        """Type into the table of options, for the first model."""
        table = self.ui.configTable
        self.ui.optionsSection.setCurrentIndex(self.ui.optionsSection.findText(section))
        self.widget.updateConfigTable()
        rows = {table.item(row, 0).text(): row for row in range(table.rowCount)}
        for name, value in options.items():
            if isinstance(value, bool):
                table.cellWidget(rows[name], 1).setChecked(value)
            else:
                table.item(rows[name], 1).shown = str(value)

    def click(self, handler):
        """Call a method of the module, and return the text of the dialogs that it has opened."""
        self.dialogs.clear()
        getattr(self.widget, handler)()
        return "\n".join(self.dialogs)


def _load(app):
    bases = dict.fromkeys(("", "Widget", "Logic", "Test"), Base)
    qt = MagicMock(QComboBox=Control, QTableWidgetItem=Control, QCheckBox=CheckBox, QDialog=Base)
    app.util.VTKObservationMixin = type("VTKObservationMixin", (), {})
    stand_ins = {
        **{name: MagicMock() for name in ("ctk", "SampleData", "vtkSegmentationCore")},
        "qt": qt,
        "vtk": MagicMock(vtkStringArray=Names),
        "SimpleITK": SimpleNamespace(ReadImage=str),
        "sitkUtils": SimpleNamespace(PushVolumeToSlicer=lambda path, *_, **__: path),
        "slicer": app,
        "slicer.util": app.util,
        "slicer.i18n": SimpleNamespace(tr=str, translate=MagicMock()),
        "slicer.ScriptedLoadableModule": SimpleNamespace(**{f"ScriptedLoadableModule{k}": v for k, v in bases.items()}),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(SOURCE)
        patch.setattr(sys, "dont_write_bytecode", True)
        for name, stand_in in stand_ins.items():
            patch.setitem(sys.modules, name, stand_in)
        return runpy.run_path(str(SOURCE / "MONAILabel.py"))
