"""CSV as people save it gives the clean file's answer, or a message with the row and column."""

import re

import numpy as np
import pytest

from distampi.core.errors import LogError
from distampi.logs import read_transitions
from logged import assert_same, joined

CLEAN = """\
state_0,state_1,action,reward,next_state_0,next_state_1,terminated
0.25,-1.5,left,1234.5,0.5,2,false
0.5,2,right,-1,0.75,1e-3,false
1.125,3,left,0,1,-2.5,true
"""
HEADER, BODY = CLEAN.split("\n", 1)
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")

SAVED = {
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "tabs and decimal commas": SEMICOLONS.replace(";", "\t"),
    "quoted decimal commas": re.sub(r"[^;\n]+", r'"\g<0>"', SEMICOLONS).replace(";", ","),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "title": 'Reward, state and action; 5" wheel\n\nExported today,,,,,,\n' + CLEAN,
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,,,,\n  \n,,\n"),
    "headers": "State 0, STATE_1 ,Action,Reward,Next State 0,nextState1,Terminated\n" + BODY,
    "spaces": CLEAN.replace(",", " , "),
    "capitals": CLEAN.replace("false", "FALSE").replace("true", "True"),
    "digits": CLEAN.replace("false", "0").replace("true", "1.0"),
    "empty columns": re.sub(r"(?m)^(.+)$", r",\1,,", CLEAN),
    "notes": HEADER + ",note\n" + BODY.replace("\n", ',"a, b\nc"\n'),
    "thousands": SEMICOLONS.replace("1234,5", "1.234,5").replace("-", "−").replace("e−", "E-"),
    "spaced thousands": SEMICOLONS.replace("1234,5", "1\u00a0234,5"),
    "accountants' signs": CLEAN.replace("-1.5", "(1.5)").replace("-2.5", "2.5-"),
    "wide digits": CLEAN.replace("0.75", "０．７５"),
    "all at once": "\ufeffsep=;\r\nRun 7\r\n;;\r\n" + SEMICOLONS.replace("\n", "\r\n;;;;;;\r\n"),
}


@pytest.fixture
def read(tmp_path):
    def read(text, saved_as="utf-8", **settings):
        (tmp_path / "log.csv").write_bytes(text.encode(saved_as))
        return read_transitions(tmp_path / "log.csv", 0.9, **settings)

    return read


def test_the_clean_file(read):
    batch = joined(read(CLEAN))
    assert batch.states.tolist() == [[0.25, -1.5], [0.5, 2], [1.125, 3]]
    assert batch.next_states.tolist() == [[0.5, 2], [0.75, 0.001], [1, -2.5]]
    assert [column.tolist() for column in batch[1:4]] == [[0, 1, 0], [1234.5, -1, 0], [0.9, 0.9, 0]]


@pytest.mark.parametrize("way", SAVED)
def test_other_ways_to_save_it_give_the_same(read, way):
    assert_same(read(SAVED[way]), read(CLEAN))


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_must_be_named(read, encoding):
    text = CLEAN.replace("left", "zurück")
    with pytest.raises(LogError, match="name its encoding"):
        read(text, encoding)
    assert_same(read(text, encoding, encoding=encoding), read(text))


@pytest.mark.parametrize(("mark", "other"), [",.", ".,"])
def test_a_mark_that_may_set_off_thousands_must_be_stated(read, mark, other):
    text = f"state;action;reward;terminated\n1;0;2;0\n2;1;1{mark}250;1\n"
    with pytest.raises(LogError, match=r"row 3, column 'reward' holds '1.250'.*decimal="):
        read(text)
    assert read(text, decimal=mark).reward_bounds == (1.25, 2)
    assert read(text, decimal=other).reward_bounds == (2, 1250)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("right,-1", "right,"), "row 3, column 'reward' is empty"),
        (CLEAN.replace("right", " "), "row 3, column 'action' is empty"),
        (CLEAN.replace("true", ""), "row 4, column 'terminated' is empty"),
        (CLEAN.replace("true", "maybe"), "row 4, column 'terminated' holds 'maybe'"),
        (CLEAN.replace("0.75", "NaN"), "row 3, column 'next_state_0' holds 'NaN'"),
        (CLEAN.replace("0.75", "#N/A"), "row 3, column 'next_state_0' holds '#N/A'"),
        (CLEAN.replace("0.75", "75%"), "row 3, column 'next_state_0' holds '75%'"),
        (SEMICOLONS.replace("0,75", "0.75"), "row 3, column 'next_state_0' holds '0.75'.*alike"),
        (SEMICOLONS.replace("1,125", "1.125"), "row 4, column 'state_0' holds '1.125'"),
        (SAVED["all at once"].replace("0,75", ""), "row 8, column 'next_state_0' is empty"),
        (SAVED["notes"] + ",,,,,,,late\n", "row 5, column 'state_0' is empty"),
        (CLEAN.replace("0.75", "0,75"), "row 3 is too long"),
        (CLEAN + "0.5,2,ri", "row 5 ends before column 'reward'"),
        (
            HEADER + ",note\n" + BODY.replace("\n", ",\n").replace(",\n", ',"\n', 1),
            "row 2 opens a quote",
        ),
        (HEADER + ",note\n" + BODY.replace("\n", ',"\n'), "row 2 opens a quote"),
        (BODY + CLEAN, "row 1 looks like data"),
        (CLEAN + CLEAN, "row 5, column 'state_0' holds 'state_0'"),
        ("My log\n" + CLEAN.replace("reward", "pay"), "has no column 'reward'"),
        (BODY, "has no column 'state_0'"),
        (HEADER, "A log needs at least one"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_a_fault_is_placed_as_a_spreadsheet_shows_it(read, text, message):
    with pytest.raises(LogError, match=rf"log\.csv.*{message}"):
        read(text)


def test_an_empty_list_is_no_next_state(read):
    text = 'state,action,reward,next_state,terminated\n"[1, 2]",0,1,"[2, 3]",0\n"[2, 3]",1,1,[],1\n'
    assert_same(read(text), read(text.replace("[]", "")))


def test_true_and_false_are_states(read):
    text = "state_0,state_1,action,reward,terminated\nTRUE,no,0,1,0\nfalse,Yes,1,2,1\n"
    assert joined(read(text)).states.tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("delimiter", [",", " ", "\t"])
def test_numpys_header_is_read(tmp_path, delimiter):
    header = delimiter.join(["state", "action", "reward", "terminated"])
    np.savetxt(
        tmp_path / "log.txt", [[0.5, 0, 1, 0], [2, 1, 3, 1]], delimiter=delimiter, header=header
    )
    batch = joined(read_transitions(tmp_path / "log.txt", 0.9))
    assert (batch.next_states.tolist(), batch.discounts.tolist()) == ([[2], [2]], [0.9, 0])


def test_a_header_of_unknown_names_is_still_the_header(tmp_path):
    (tmp_path / "log.csv").write_text(",Charge,Move,Profit\n0,1.5,wait,0\n1,2.5,buy,1\n")
    with pytest.raises(LogError, match="Charge"):
        read_transitions(tmp_path / "log.csv", gamma=0.9)
