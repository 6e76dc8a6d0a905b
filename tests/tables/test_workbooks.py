"""Each format of workbook is read with no warning from calamine."""

import zipfile

import pytest

from jaxreg.tables.files import workbooks

pytestmark = pytest.mark.filterwarnings("error")
CELLS = [["x", "y"], ["1", "2.5"]]

_SPREADSHEET = "application/vnd.oasis.opendocument.spreadsheet"
_NAMESPACES = " ".join(
    f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
    for name in ("office", "table", "text", "manifest")
)


def _write_xlsx(path):
    import openpyxl

    book = openpyxl.Workbook()
    for row in CELLS:
        book.active.append(row)
    book.save(path)


def _write_ods(path):
    """No extra writes this format, so here is the least that makes such a file."""
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = [f"<table:table-row>{''.join(map(cell.format, row))}</table:table-row>" for row in CELLS]
    content = (
        f"<office:document-content {_NAMESPACES}><office:body><office:spreadsheet>"
        f'<table:table table:name="Sheet">{"".join(rows)}</table:table>'
        "</office:spreadsheet></office:body></office:document-content>"
    )
    with zipfile.ZipFile(path, "w") as book:
        book.writestr("mimetype", _SPREADSHEET)
        book.writestr("META-INF/manifest.xml", f"<manifest:manifest {_NAMESPACES}/>")
        book.writestr("content.xml", content)


@pytest.mark.host
@pytest.mark.parametrize(("name", "write"), [("t.xlsx", _write_xlsx), ("t.ods", _write_ods)])
def test_the_cells_are_read(name, write, tmp_path):
    write(tmp_path / name)
    rows = workbooks.read(tmp_path / name, sheet=None, expected=None, skip=0, decimal=".").rows
    assert [row.cells for row in rows] == CELLS
