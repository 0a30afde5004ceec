"""Traces as spreadsheets and scripts export them."""

import pytest

from foredraft.errors import SetupError
from foredraft_cli.simulate.trace import Arrival, read_trace

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
ROWS = "2023-11-12 23:59:59,4808,10\n2023-11-13 00:00:01,110,27\n"
TRACE = HEADER + ROWS
ARRIVALS = [Arrival(0, 4808, 10), Arrival(2, 110, 27)]


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (path := tmp_path / "trace").write_bytes(text.encode(encoding))
        return read_trace(path)

    return read


def dated(first, second):
    return f"{HEADER.replace(',', ';')}{first};4808;10\n{second};110;27\n"


def counted(tokens):
    return TRACE.replace(",", ";").replace("4808", tokens)


@pytest.mark.parametrize("delimiter", [",", ";", "\t", ", "])
@pytest.mark.parametrize(
    "text",
    [
        TRACE.lower(),
        TRACE.upper().replace("\n", "\r"),
        '"Time Stamp","Context tokens","generated_tokens"\n' + ROWS,
        'Requests of "chat; by day,,\n\nExported,2023-11-14\n' + TRACE,
        "sep=,\n" + TRACE.replace("\n", "\n,,\n\n"),
        TRACE.replace("\n", ",\r\n"),
        TRACE.replace(",10\n", ",10\n" + HEADER),
        "," + HEADER[:-1] + ',Note\n0,2023-11-12 23:59:59,4808,10,"a\nb"\n1,2023-11-13 00:00:01,110,27,\n',
    ],
)
def test_the_layout_changes_nothing(read, text, delimiter):
    assert read(text.replace(",", delimiter)) == ARRIVALS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_the_encoding_changes_nothing(read, encoding):
    assert read("Anfragen für März\n" + TRACE, encoding) == read(TRACE, encoding) == ARRIVALS


@pytest.mark.parametrize(
    "tokens", ["4808.0", "4808,00", "4808.000", "4.808E+03", "4,808E+03", "4\xa0808", "4,808.0", "4.808,0"]
)
def test_a_whole_number_may_be_spelt_in_other_ways(read, tokens):
    assert read(counted(tokens)) == ARRIVALS


@pytest.mark.parametrize(
    "dates",
    [
        ("12/11/2023 23:59:59", "13/11/2023 00:00:01"),
        ("11/12/23 11:59:59 PM", "11/13/23 12:00:01 AM"),
        ("30.11.2023 23:59:59,5", "01.12.2023 00:00:01,5"),
        ("2023/11/06 23:59:59", "2023/11/07 00:00:01"),
        ("6 Nov 2023 23:59:59", "Nov 7, 2023 00:00:01"),
        ("06-Nov-23 23:59:59", "07-Nov-23 00:00:01"),
        ("05/05/2023 10:00:00", "05/05/2023 10:00:02"),
        ("2023-10-29 02:59:59 GMT+0200", "2023-10-29 02:00:01 GMT+0100"),
        ("2023-11-06 23:59:59 UTC", "2023-11-07T01:00:01+01:00"),
    ],
)
def test_a_date_with_one_reading_is_read(read, dates):
    assert read(dated(*dates)) == ARRIVALS


def test_json_lines_may_have_a_title_other_letter_case_and_floats(read):
    first = '{"Timestamp": 0.0, "Input_Length": 600.0, "output_length": "5", "Hash_IDs": [7.0, "8"]}\n'
    second = '{"timestamp": "1500", "input_length": 1.1e3, "output_length": 1.000, "hash_ids": [7, 8]}\n'
    assert read(f"# Tuesday\n{first}\n{second}") == [Arrival(0, 600, 5, (7,)), Arrival(1.5, 1100, 1, (7, 8))]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (counted("4.808"), "line 2: ContextTokens '4.808' is ambiguous: write numbers with no thousands"),
        (counted("1,000"), "line 2: ContextTokens '1,000' is ambiguous"),
        (counted("4808.5"), "line 2: ContextTokens must be a whole number of tokens, not '4808.5'"),
        (counted("1e999999999"), "line 2: ContextTokens must be a whole"),
        (counted("NaN"), "line 2: ContextTokens must be a whole"),
        (TRACE.replace("4808", "4,808"), "line 2: it has 4 columns, not 3"),
        (
            "Title\n\n" + dated("01/02/2024 10:00", "01/03/2024"),
            "line 4: .*'01/02/2024 10:00' is ambig.*write",
        ),
        (dated("13/11/2023", "11/14/2023"), "line 3: .*'11/14/2023' orders day and month unlike"),
        (dated("17:04.0", "17:05.0"), "line 2: .*'17:04.0' lacks a year, month or day"),
        (dated("Nov 16 18:17:03", "Nov 16 18:17:04"), "line 2: .* lacks a year"),
        (dated("1701011612345", "1701011612346"), "line 2: .*'1701011612345' is a number in an unknown unit"),
        (dated("45246.76", "45246.77"), "line 2: .* unknown unit"),
        (dated("2023-11-16 18:17 CST", "2023-11-16"), "line 2: .* ambiguous time zone"),
        (TRACE + "Total,4918,37", "line 4: TIMESTAMP must be a date and time, not 'Total'"),
        (ROWS + TRACE, "line 1: it is a request above the header"),
        ("Title\nTIMESTAMP,ContextTokens\n", "line 2: it lacks GeneratedTokens"),
        (HEADER.replace("\n", ",timestamp\n"), "line 1: .* one column named TIMESTAMP, and has 2"),
        (HEADER.replace("\n", ",Note\n") + ROWS.replace("\n", ',"a\n', 1), "line 2: unexpected end"),
        ('th": 1, "output_length": 5}\n{}', "line 1: it is not JSON"),
        ('{"timestamp": 0, "input_length": 1, "output_length": 1, "hash_ids": [1e19]}', "holds 1e\\+19"),
    ],
)
def test_what_could_be_misread_stops_with_its_line(read, text, words):
    with pytest.raises(SetupError, match=words):
        read(text)
