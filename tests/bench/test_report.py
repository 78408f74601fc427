from xml.etree import ElementTree

import pytest

from bench.docs import PAGE, write_docs
from bench.programs import BenchError
from bench.report import Chart, Table, Target, tables
from bench.suites import SUITES

FINDINGS = [Table(["Proxy", "CPU"], [["A", 1234.5]]), Chart("CPU < time", {"A": 2, "B": 1})]


@pytest.fixture
def page(tmp_path):
    copy = tmp_path / PAGE.name
    copy.write_text(PAGE.read_text())
    return copy


@pytest.mark.parametrize(("value", "verdict"), [(1.5, "met"), (1.501, "missed")])
def test_a_target_is_met_up_to_its_limit(value, verdict):
    (table,) = tables([Target("CPU", value, 1.5)])
    assert table.split("|")[-2].strip() == verdict


def test_the_page_has_a_place_for_every_suite_and_writing_again_changes_nothing(page):
    write_docs(page, dict.fromkeys(SUITES, FINDINGS), "A machine.")
    once = page.read_text()
    write_docs(page, {"headline": FINDINGS}, "A machine.")
    assert page.read_text() == once
    assert once.count("| A     | 1,234 |") == len(SUITES)
    texts = ElementTree.parse(page.with_name("performance-headline.svg")).findall("{*}text")
    assert [each.text for each in texts] == ["CPU < time", "B", "1", "A", "2"]


def test_a_missing_marker_is_an_error(page):
    with pytest.raises(BenchError, match="no <!-- bench: other -->"):
        write_docs(page, {"other": []}, "A machine.")
