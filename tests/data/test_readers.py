"""Reading the rows of each file format. Python's csv and json, openpyxl and Arrow write what is read."""

import csv
import gzip
import io
import json
import zipfile
from datetime import date, datetime, time, timedelta

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tunewright.data import blocks, excel, files, readers
from tunewright.data.readers import read_file
from tunewright.errors import DataError

KNOWN = ("prompt", "completion")
NAMES = (*KNOWN, "question", "answer", "summary", "text", "page")
awkward = st.sampled_from("\u2028\x85\x0c\n\t,;|\"'[]{}\\#/` ")
texts = st.text(st.characters(exclude_categories=["Cs"]) | awkward | st.just("\r"))
cells = st.text(st.characters(exclude_categories=["Cs", "Cc", "Cf", "Zs"]) | awkward).map(lambda text: f"a{text}z")
endings = st.sampled_from(["\n", "\r\n", "\r"])
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])


def saved(file, text, ending="\n", encoding="utf-8", zipped=False):
    content = text.replace("\n", ending).encode(encoding)
    file.write_bytes(gzip.compress(content) if zipped else content)
    return file


def values(file):
    return [found.row() for found in read_file(file, NAMES)]


def table(file):
    return [tuple(row.values()) for row in values(file)]


def workbook(file, *sheets):
    """A cell is a value, or a value and its number format."""
    book = openpyxl.Workbook()
    for index, rows in enumerate(sheets):
        sheet = book.create_sheet(f"Sheet{index + 1}") if index else book.active
        for row, cells in enumerate(rows, start=1):
            for column, given_cell in enumerate(cells, start=1):
                value, code = given_cell if isinstance(given_cell, tuple) else (given_cell, "General")
                sheet.cell(row, column, value).number_format = code
    book.save(file)
    return file


def rewritten(file, old, new, part="xl/worksheets/sheet1.xml"):
    with zipfile.ZipFile(file) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    assert old in parts[part]
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in (parts | {part: parts[part].replace(old, new)}).items():
            archive.writestr(name, content)
    return file


@given(
    st.lists(st.dictionaries(st.sampled_from(KNOWN), texts | st.lists(texts | st.integers(), max_size=2), min_size=1)),
    st.sampled_from(["\n", "\n\n", " \n\t\n", ",\n"]),
    st.sampled_from([None, 2]),
    st.sampled_from(["%s", "%s\n", "[%s]", "[\n%s,\n]\n", '{"data": [%s]}', "```json\n[%s]\n```", "// rows\n[%s]"]),
    st.tuples(endings, encodings, st.booleans()),
    st.sampled_from([1, 7, 2**20]),
)
def test_any_way_of_saving_json_gives_the_same_rows(tmp_path_factory, rows, separator, indent, layout, how, block):
    rows = [{"prompt": ""}, *rows]
    separator = ", " if "[" in layout else separator
    text = layout % separator.join(json.dumps(row, ensure_ascii=False, indent=indent) for row in rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(readers, "_BLOCK", block)
        assert values(saved(tmp_path_factory.getbasetemp() / "rows", text, *how)) == rows


@given(
    st.lists(st.tuples(cells, cells), max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["", "\n\n", "Prompt data, 2019\n\n", "sep=;\n", "Exported by:,someone\nRows:,5\n"]),
    st.sampled_from([str.lower, str.upper, "{} ".format]),
    st.tuples(endings, encodings, st.booleans()),
)
def test_any_way_of_saving_a_table_gives_the_same_rows(tmp_path_factory, rows, separator, quoting, title, case, how):
    writer = csv.writer(text := io.StringIO(), delimiter=separator, quoting=quoting, lineterminator="\n")
    writer.writerows([map(case, KNOWN), *rows, [], ["", ""]])
    file = saved(tmp_path_factory.getbasetemp() / "rows.CSV", title + text.getvalue(), *how)
    found = list(read_file(file, KNOWN))
    # A cell of lines that each look like a row cannot be told from stray quotes, unless every cell is quoted.
    doubted = {row.problem for row in found if row.problem}
    assert all(quoting == csv.QUOTE_MINIMAL and problem.startswith("quotes join") for problem in doubted)
    read = [tuple(row.value.values()) for row in found if not row.problem]
    missing = [row for row in rows if row not in read]
    assert read == [row for row in rows if row in read] and len(read) + len(doubted) == len(rows)
    assert all(any(separator in cell and "\n" in cell for cell in row) for row in missing)


sheet_texts = st.text(st.characters(categories=["L", "N", "P"]) | st.sampled_from("\n\t <&")).map("a{}z".format)


@settings(max_examples=25)
@given(
    st.lists(st.tuples(sheet_texts, sheet_texts | st.integers(-(10**14), 10**14)), max_size=5),
    st.sampled_from([[], [["Summary"], []], [["Exported by:", "someone"], ["Rows:", 5]]]),
)
def test_a_workbook_gives_the_rows_that_were_written(tmp_path_factory, rows, titles):
    file = workbook(tmp_path_factory.getbasetemp() / "rows.XLSX", [*titles, KNOWN, ["Q", "A"], *map(list, rows)], [])
    assert table(file) == [("Q", "A"), *((prompt, str(answer)) for prompt, answer in rows)]


@given(
    st.lists(st.fixed_dictionaries({"prompt": texts, "turns": st.lists(st.dictionaries(st.sampled_from("ab"), texts))}))
)
def test_parquet_gives_the_rows_that_were_written(tmp_path_factory, rows):
    rows = [{"prompt": "", "turns": [{"a": ""}]}, *rows]
    file = tmp_path_factory.getbasetemp() / "rows.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file, row_group_size=3)
    assert values(file) == rows


@given(st.binary(max_size=40) | st.text(awkward | st.sampled_from("prompt:1\r")).map(str.encode), st.data())
def test_any_bytes_give_rows_or_a_clear_error(tmp_path_factory, junk, data):
    start = data.draw(st.sampled_from([b"", b"[{", b"prompt,completion\n", b"PAR1", b"\x1f\x8b", b"\xff\xfe"]))
    file = tmp_path_factory.getbasetemp() / data.draw(st.sampled_from(["a.json", "a.csv", "a.txt", "a.xlsx", "a"]))
    file.write_bytes(start + junk)
    try:
        lines = [found.line for found in read_file(file, KNOWN)]
    except DataError as error:
        assert file.name in str(error)
    else:
        assert lines == sorted(lines)


def test_parquets_own_types_give_what_was_meant(tmp_path):
    turns = pyarrow.array(['{"a": null}', "[1]"], pyarrow.json_())
    columns = {"turns": pyarrow.ListArray.from_arrays([0, 2], turns), "answer": pyarrow.array([0.1], pyarrow.float32())}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "rows.parquet")
    assert values(tmp_path / "rows.parquet") == [{"turns": [{"a": None}, [1]], "answer": 0.1}]


def test_a_row_is_named_by_the_line_where_it_begins(tmp_path):
    table = 'Title\n\nprompt,completion\n"two\nlines",A\nQ,1,234\n\nQ\n"Q" x,A\nQ,A\n'
    found = list(read_file(saved(tmp_path / "rows.csv", table), KNOWN))
    assert [(row.line, (row.problem or "")[:7]) for row in found] == [
        (4, ""), (6, "3 cells"), (8, "1 cells"), (9, "a quote"), (10, ""),
    ]  # fmt: skip
    found = read_file(saved(tmp_path / "rows.json", '[\n {\n  "a": 1\n },\n {}, {}\n]'), KNOWN)
    assert [(row.line, row.where) for row in found] == [(2, ""), (5, ""), (5, "row 3: ")]


@pytest.mark.parametrize(
    "text",
    [
        "[1] One, two.\n\nThree\n",
        '{"prompt": "Q"}\n',
        "[\n" + "// a // b // c // d\n" * 12,
        "Rows have an id, prompt, completion, and so on.\nA, b, c, d\n",
        "The file begins with\nquestion,answer\nand,then\nits,rows\n",
        "The file begins with\nquestion\tanswer\nQ\tA\nand so on.\n",
        "It was a long tale.\n" * 6 + "question\tanswer\nQ\tA\n",
        "Summary\nIt went well.\n",
        "Summary\tIt went well.\nThe rest is prose.\n",
        "\tIndented.\n\tSo is this.\n",
        '"An open quote\nnever closes\n',
    ],
)
def test_a_text_file_is_a_document_a_line(tmp_path, text):
    assert values(saved(tmp_path / "a.txt", text)) == [{"text": line} for line in text.split("\n") if line]


@pytest.mark.parametrize("title", ["", "Prices\t\n\t\n", "Summary\n\n"])
def test_a_text_file_that_excel_saved_is_a_table(tmp_path, title):
    file = saved(tmp_path / "a.txt", f"{title}prompt\tcompletion\n007\t1.50\n", "\r\n", "utf-16")
    assert values(file) == [{"prompt": "007", "completion": "1.50"}]


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(
    "answer",
    [
        "See:\n| Question | Answer | Page |\n| --- | --- | --- |\n| Why? | So. | 3 |",
        "The file is\nquestion;answer;page\nQ;A;1",
        "It rose,\nand then, in May, it fell\nto 1,000",
        "def f():\n\treturn 1",
        "x = 280\nanswer = round(x,3)",
        "We expect:\ngrowth;•\nprofit;•\nand more",
    ],
)
def test_a_cell_is_never_taken_for_a_header_or_for_rows(tmp_path, delimiter, answer):
    rows = [("Show it", answer), *((f"Q{number}", f"A{number}") for number in range(10))]
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows([KNOWN, *rows])
    assert table(saved(tmp_path / "a.csv", text.getvalue())) == rows
    with pytest.raises(DataError, match="none of the columns 'Asked', 'Said' is known, so its 11 row"):
        values(saved(tmp_path / "a.csv", text.getvalue().replace("prompt", "Asked").replace("completion", "Said")))


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("Summary\nprompt,completion\nQ,A\n", [("Q", "A")]),
        ("Question;\n;\nprompt;completion\nQ;A\n", [("Q", "A")]),
        ("Text\nid,text\n1,T\n", [("1", "T")]),
        ("Acme, Inc\n\nprompt,completion\nQ,A\n", [("Q", "A")]),
        ('"Notes\nquestion,answer"\nprompt,completion\nQ,A\n', [("Q", "A")]),
        ("prompt,completion\nQ,A\n\ufeffPrompt,Completion\nR,B\n", [("Q", "A"), ("R", "B")]),
        ("prompt,completion\nSay it,question\nanswer,Yes\n", [("Say it", "question"), ("answer", "Yes")]),
        ("id,prompt,completion\n7,question,answer\n", [("7", "question", "answer")]),
        ("text\nquestion;answer\nOne\nsummary\n", [("question;answer",), ("One",), ("summary",)]),
        (",text\n0,One\n1,question\n2,Two\n", [("One",), ("question",), ("Two",)]),
        ("| prompt | completion |\n|---|:--|\n| Q | A |\n", [("Q", "A")]),
    ],
)
def test_titles_and_repeats_of_the_header_are_passed_over_and_data_is_not(tmp_path, text, rows):
    assert table(saved(tmp_path / "a.csv", text)) == rows


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "Questions,Answers\n" + "Q,A\n" * 100, "line 1: .*'Questions', 'Answers'.* 100 row.*data.columns"),
        ("a.csv", "FAQ\n\nQuestions;Answers\nQ;A\n", "line 3: .*'Questions', 'Answers'.* 1 row"),
        ("a.csv", "Summary\nQuestions,Answers\nQ,A\n", "line 2: .*'Questions', 'Answers'"),
        ("a.txt", "Questions\tAnswers\nQ\tA\n", "'Questions', 'Answers'"),
        ("a.csv", "Ticket,Kind\nIt broke,bug\nHow?,question\nWhy?,bug\n", "'Ticket', 'Kind'.* 3 row.*header is line 3"),
        ("a.csv", ",Ticket,Kind\n0,How?,text\n1,Why?,bug\n", "'Ticket', 'Kind'"),
        ("a.csv", "Word,Opposite\nup,down\nquestion,answer\nhot,cold\n", "'Word', 'Opposite'"),
        ("a.csv", 'Asked,Said\nQ,"| Question | Answer |"\nR,B\n', "'Asked', 'Said'"),
        ("a.csv", "Word\ncat\ntext\ndog\n", "'Word'"),
        ("a.csv", '{"prompt": "Q"}\n', "end its name in .jsonl"),
        ("a.csv", "prompt,completion\nQ,A\ncompletion,prompt\nB,R\n", "line 3: a second header.*on line 1"),
        ("a.csv", "prompt,completion\nQ,A\nquestion,answer\nR,B\n", "line 3: a second header"),
        ("a.csv", "prompt,completion\nQ,A\nid,question,answer\n1,R,B\n", "line 3: a second header"),
        ("a.csv", "prompt,completion\nQ,A\nprompt;completion\nR;1,5\n", "line 3: a second header"),
        ("a.csv", "id,text\n1,T\ntext,id\nU,2\n", "line 3: a second header"),
        ("a.csv", "Summary,Spring\nprompt,completion\nQ,A\n", "line 2: a second header"),
        (
            "a.dat",
            "prompt,completion\nQ,A\n",
            "End its name in .jsonl, .json, .ndjson, .csv, .tsv, .xlsx, .parquet, .arrow or",
        ),
    ],
)
def test_a_table_without_one_plain_header_is_refused(tmp_path, name, text, message):
    with pytest.raises(DataError, match=message):
        list(read_file(saved(tmp_path / name, text), NAMES))


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("rows", ['Q,"To be\nR,B\nS,5"', '"To be,A\nR,B\n5",C', 'Q,"To be\nR,B\n5",C'])
def test_rows_that_stray_quotes_join_are_each_named(tmp_path, delimiter, rows):
    text = f"prompt,completion\n{rows}\nT,D\n".replace(",", delimiter)
    *joined, last = read_file(saved(tmp_path / "a.tsv", text), KNOWN)
    assert [(row.line, row.problem[:24]) for row in joined] == [(n, "quotes join lines 2 to 4") for n in (2, 3, 4)]
    assert (last.line, last.row()) == (5, {"prompt": "T", "completion": "D"})


@pytest.mark.parametrize(
    "text",
    [
        'prompt,completion\nQuote?, "To be\nSize?, big\nLength?, 5"\n',
        '"prompt"\t"completion"\nQ\t"To be\nR\tB\nS\t5"\n',
        'prompt\tcompletion\nQ\t"To be\nR\t""\nS\t5"\n',
        'prompt\tcompletion\tid\nQ\t"To be\t1\nR\tB\nS\t5"\t3\n',
    ],
)
def test_other_stray_quotes_are_found_too(tmp_path, text):
    assert [row.problem[:11] for row in read_file(saved(tmp_path / "a.tsv", text), KNOWN)] == ["quotes join"] * 3


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "cell",
    [
        "Hi,\nmy card is lost\nThanks,\nAnn",
        "Dear Ann,\nthanks",
        "Hello,\n\nthe site is down",
        "Hello, Ann\nthanks",
        "def f(a):\n    x,y=a\n    return y,x",
        "SELECT\n  a,\n  b,\n  c FROM t GROUP BY a,b",
        "int a;\nint b;\n\treturn a;",
    ],
)
def test_letters_and_code_in_a_valid_table_are_read(tmp_path, delimiter, cell):
    with (file := tmp_path / "a.csv").open("w", newline="") as stream:
        csv.writer(stream, delimiter=delimiter).writerows([["prompt", "completion"], [cell, "A"], ["Q", cell]])
    assert values(file) == [{"prompt": cell, "completion": "A"}, {"prompt": "Q", "completion": cell}]


def test_excels_text_may_have_a_title_and_a_footer(tmp_path):
    *rows, footer = read_file(saved(tmp_path / "a.txt", "Export\nprompt\tcompletion\na\tb\nc\td\n2 rows"), KNOWN)
    assert [row.row()["completion"] for row in rows] == ["b", "d"] and footer.problem


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize(
    ("name", "line"), [("a.csv", "text,{}\n"), ("a.jsonl", '{{"text": "{}"}}\n'), ("a.txt", "{}\r")]
)
def test_a_late_byte_that_does_not_decode_refuses_the_file_before_its_first_row(tmp_path, name, line, zipped):
    text = line.format("x" * 999) * 1500 + line.format("café")
    file = saved(tmp_path / name, text, encoding="cp1252", zipped=zipped)
    for opened in (
        lambda: next(read_file(file, NAMES)),
        lambda: blocks.row_blocks(file, NAMES),
        lambda: blocks.text_blocks(file, 100),
    ):
        with pytest.raises(DataError, match=r"line 1501: not UTF-8.*save it as UTF-8"):
            opened()


@pytest.mark.parametrize("layout", ["%s\n%s\n", "[%s, %s]", '{"data": [%s, %s]}', "%s %s"])
def test_json_numbers_stay_as_typed(tmp_path, monkeypatch, layout):
    typed = ("1.50", "12345678901234567.89")
    file = saved(tmp_path / "a.jsonl", layout % tuple(f'{{"completion": {number}}}' for number in typed))
    assert tuple(str(row["completion"]) for row in values(file)) == typed
    if "\n" in layout:
        monkeypatch.setattr(blocks, "BLOCK_BYTES", 16)
        found = blocks.row_blocks(file, KNOWN)
        assert tuple(str(row.value["completion"]) for n in range(found.count) for row in found.read(n)) == typed


def test_an_array_gives_the_values_that_json_lines_give(tmp_path):
    row = r'{"small": 0.0000001, "large": 1e5, "blank": NaN, "cut": "\ud83d"}'
    for layout in ("%s\n%s\n", "[%s, %s]"):
        first, _ = values(saved(tmp_path / "a.json", layout % (row, row)))
        assert list(map(str, first.values())) == ["0.0000001", "1e5", "nan", "\ud83d"]


def test_json_objects_may_run_over_lines_and_a_bad_line_is_skipped(tmp_path):
    assert values(saved(tmp_path / "a.json", '{"a": 1,\n "b": 2}\n{"a": 3}')) == [{"a": 1, "b": 2}, {"a": 3}]
    found = read_file(saved(tmp_path / "a.json", '{"a": 1,\n{"a": 2}\n'), KNOWN)
    assert [(row.line, row.value, bool(row.problem)) for row in found] == [(1, None, True), (2, {"a": 2}, False)]


MONEY, MOMENT = r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)', datetime(2024, 3, 5, 14, 7, 9)
SHOWN = [
    (12.0, "General", "12"),
    (0.1 + 0.2, "General", "0.3"),
    (-1e-7, "General", "-0.0000001"),
    (1.5, "@", "1.5"),
    (1.5, "0.00", "1.50"),
    (2.675, "0.00", "2.68"),
    (-0.001, "0.00", "0.00"),
    (0.5, "#.0#", ".5"),
    (7, "000", "007"),
    (0.125, "0.0%", "12.5%"),
    (0.07, "0%", "7%"),
    (-1234567.5, "#,##0", "-1,234,568"),
    (-1234, "#,##0_);[Red](#,##0)", "(1,234)"),
    (1234.5, MONEY, "$1,234.50"),
    (-5, MONEY, "$(5.00)"),
    (0, MONEY, "$-"),
    (-5, "[$€-407]0.00", "-€5.00"),
    (7_594_000, '0.0,," million"', "7.6 million"),
    (99_999, "0.00E+00", "1.00E+05"),
    (True, "General", "TRUE"),
    ("007", "0.00", "007"),
    ("one_x000D_\ntwo", "General", "one\ntwo"),
    (date(2024, 3, 5), "mm-dd-yy", "2024-03-05"),  # the format that follows each computer's region
    (MOMENT, "dd/mm/yyyy", "05/03/2024"),
    (MOMENT, r"[$-409]mmmm\ d\,\ yyyy;@", "March 5, 2024"),
    (MOMENT, "yyyy-mm-dd h:mm:ss", "2024-03-05 14:07:09"),
    (time(14, 7), "h:mm AM/PM", "2:07 PM"),
    (timedelta(hours=26, minutes=5), "[h]:mm:ss", "26:05:00"),
]


def test_a_workbooks_cells_are_read_as_they_are_shown(tmp_path):
    file = workbook(tmp_path / "a.xlsx", [KNOWN, *([code, (value, code)] for value, code, _ in SHOWN)])
    assert table(file) == [(code, shown) for _, code, shown in SHOWN]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("=1+1", "a formula with no stored result"),
        ("#DIV/0!", "the error #DIV/0!"),
        ((0.5, "# ?/?"), "the format '# ?/?'"),
        ((5, '[>9]0;"few"'), "the format"),
        ((MOMENT, "[$-407]d. mmmm yyyy"), "the format"),
    ],
)
def test_a_cell_that_cannot_be_read_as_shown_is_named_if_its_column_is_read(tmp_path, cell, message):
    file = workbook(tmp_path / "a.xlsx", [[*KNOWN, "note"], ["Q", cell], ["R", "B", cell]])
    bad, good = read_file(file, KNOWN)
    assert bad.line == 2 and "cell B2" in bad.problem and message in bad.problem
    assert good.row()["completion"] == "B"


def test_a_formula_gives_its_stored_result_unless_that_is_a_placeholder(tmp_path):
    file = workbook(tmp_path / "a.xlsx", [KNOWN, ["Q", ("=1/8", "0.0%")], ["R", "=1-1"]])
    rewritten(rewritten(file, b"1/8</f><v", b"1/8</f><v>0.125</v><v"), b"1-1</f><v", b"1-1</f><v>0</v><v")
    stored, placeholder = read_file(file, KNOWN)
    assert stored.row()["completion"] == "12.5%" and "no stored result" in placeholder.problem
    assert table(rewritten(file, b'fullCalcOnLoad="1"', b"", "xl/workbook.xml")) == [("Q", "12.5%"), ("R", "0")]


def test_a_merged_cell_belongs_to_each_of_its_rows_whatever_size_the_sheet_states(tmp_path):
    book = openpyxl.load_workbook(file := workbook(tmp_path / "a.xlsx", [KNOWN, ["Q", "A"], [None, "B"], [None, "C"]]))
    book.active.merge_cells("A2:A3")
    book.save(file)
    assert table(rewritten(file, b'ref="A1:B4"', b'ref="A1:A1"')) == [("Q", "A"), ("Q", "B"), ("", "C")]


def test_other_sheets_are_never_dropped_unsaid_or_mixed_in(tmp_path, caplog):
    rows, file = [KNOWN, ["Q", "A"]], tmp_path / "a.xlsx"
    assert table(workbook(file, [["Read me first."]], rows)) == [("Q", "A")]
    assert "only the sheet 'Sheet2' is read. Left out as notes: 'Sheet'" in caplog.text
    for other in (rows, [["R", "B"]], [["text"], ["T"]]):
        with pytest.raises(DataError, match="2 sheets that may hold rows: 'Sheet', 'Sheet2'"):
            values(workbook(file, rows, other))
    with pytest.raises(DataError, match=r"'Questions', 'Answers' is known, so its 1 row"):
        values(workbook(file, [["Questions", "Answers"], ["Q", "A"]]))


def test_a_workbook_past_a_limit_is_refused(tmp_path, monkeypatch):
    file = workbook(tmp_path / "a.xlsx", [KNOWN, ["Q", "A"]])
    with pytest.raises(DataError, match="unzips to more than the limit"):
        values(rewritten(file, b"<sheetData>", b"<sheetData>" + b" " * 2**27))
    monkeypatch.setattr(excel, "MAX_ROWS", 100)
    with pytest.raises(DataError, match="limit of 100 rows"):
        values(rewritten(workbook(file, [KNOWN, ["Q", "A"]]), b'<row r="2"', b'<row r="2000000000"'))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'[\n{"prompt": "Q"},\n{"prompt": Q}]', "line 3: not valid JSON"),
        ("a.json", b'[\n{"prompt": "Q"},\n', "cut short"),
        ("a.json", b"[{}," + b"[" * 100_000, "nested too deeply"),
        ("a.json", b'{"data": [{}], "test": [{}]}', "more follows the rows"),
        ("a.csv", b'prompt,completion\nQ,"A\nQ,A\nQ,A\n', "lines 2 to 4: a quote"),
        ("a.csv", b"prompt,completion,Prompt\nQ,A,Q\n", "two columns are named 'prompt'"),
        ("a.jsonl.gz", gzip.compress(b"{}\n" * 999)[:-9], "damaged gzip"),
        ("a.parquet", b"PAR1 cut short", "cannot be read as Parquet"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.xlsx", zipfile.stringFileHeader, "cannot be read as an Excel workbook"),
        ("a.xlsx", b"prompt,completion\n", "is not a .xlsx file"),
        ("a.csv", zipfile.stringFileHeader, "end its name in .xlsx"),
        ("a.csv", "text\nT".encode("utf-16")[:-1], "line 2: not UTF-16"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_broken_file_is_refused_with_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        values(tmp_path / name)


@pytest.mark.parametrize(
    "layout", ['{}\n{"a": "%s"}', '[{},\n{"a": "%s"}]', '[{},\n{"a": "%s', 'prompt,completion\nQ,"%s"']
)
def test_a_row_past_the_limit_is_refused(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(files, "MAX_ROW", 200)
    text = layout % (("x\n" if "prompt" in layout else "xx") * 500)
    with pytest.raises(DataError, match="line 2: longer than the limit"):
        values(saved(tmp_path / ("rows.csv" if "prompt" in layout else "rows"), text))


def test_a_file_that_unzips_past_the_limit_is_refused_before_its_first_row(tmp_path):
    (tmp_path / "rows.gz").write_bytes(gzip.compress(b"{}\n") + gzip.compress(b"\n" * 2**24) * 1000)
    rows = pyarrow.table({"text": ["x" * 2**24] * 6})
    pyarrow.parquet.write_table(rows, tmp_path / "rows.parquet", compression="zstd", use_dictionary=False)
    for name in ("rows.gz", "rows.parquet"):
        with pytest.raises(DataError, match="unzips to more than the limit"):
            next(read_file(tmp_path / name, KNOWN))
