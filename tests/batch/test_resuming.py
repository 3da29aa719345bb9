import contextlib
import hashlib
import json
import os
import random

import pytest

from warmlane.v1.inference_pb2 import GenerateResponse
from warmlane_batch import records
from warmlane_batch.backlog import find_backlog
from warmlane_batch.input_file import open_input
from warmlane_batch.output_file import open_output
from warmlane_batch.requests import Failure, parse
from warmlane_common.errors import UserError

LINES = [
    '{"prompt": "é one"}',
    "",
    "bad",
    '{"id": "\\u0085", "prompt": "\u2028"}',
    '{"prompt": "5"}',
]


class Files:
    """A job whose model repeats each prompt."""

    def __init__(self, folder):
        self.source, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.write(LINES)

    def write(self, lines):
        self.source.write_text("\n".join(lines))

    @contextlib.contextmanager
    def opened(self):
        with (
            open_input(self.source) as source,
            open_output(self.output, self.source) as output,
            find_backlog(source, output) as work,
        ):
            yield work.pending, output

    def run(self):
        """Returns the lines that it handled."""
        handled = []
        with self.opened() as (pending, output):
            for line in pending:
                given_id, result = parse(line.content)
                if not isinstance(result, Failure):
                    result = GenerateResponse(text=result.prompt)
                output.append(records.encode(records.record_of(line, given_id, result)))
                handled.append(line.number)
        return handled

    def records(self):
        with self.output.open("rb") as file:
            return sorted(map(json.loads, file), key=lambda record: record["line"])

    def refuses(self, message):
        before = self.output.read_bytes()
        with pytest.raises(UserError, match=message):
            self.run()
        assert self.output.read_bytes() == before


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


def test_an_output_cut_at_any_byte_is_completed_and_no_whole_record_is_made_again(files):
    order = files.run()
    whole = files.output.read_bytes()
    assert [record["line"] for record in files.records()] == [1, 3, 4, 5]
    for size in range(len(whole) + 1):
        files.output.write_bytes(whole[:size])
        assert files.run() == order[whole[: size + 1].count(b"\n") :]
        assert files.output.read_bytes() == whole


def test_any_records_in_any_order_are_completed(files):
    draws = random.Random(0)
    files.write([draws.choice(LINES) for _ in range(60)])
    files.run()
    expected, written = files.records(), files.output.read_bytes().splitlines(keepends=True)
    for _ in range(20):
        kept = draws.sample(written, draws.randrange(len(written)))
        files.output.write_bytes(b"".join(kept)[: -draws.randrange(1, 50)])
        files.run()
        assert files.records() == expected


def test_a_long_record_may_be_whole_or_torn(files):
    files.write([json.dumps({"prompt": "a" * 200_000})])
    files.run()
    assert files.run() == []
    os.truncate(files.output, 100_000)
    assert files.run() == [1] and len(files.records()) == 1


def test_saving_either_file_on_windows_changes_nothing(files):
    files.run()
    for path in files.source, files.output:
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert files.run() == []


def test_appended_lines_are_answered_and_a_mended_line_loses_its_error(files):
    files.run()
    files.output.chmod(0o600)
    files.write([*LINES[:2], '{"prompt": "mended"}', *LINES[3:], '{"prompt": "new"}'])
    assert sorted(files.run()) == [3, 6]
    texts = [record["response"]["text"] for record in files.records()]
    assert texts == ["é one", "mended", "\u2028", "5", "new"]
    assert files.output.stat().st_mode & 0o777 == 0o600
    assert sorted(os.listdir(files.output.parent)) == ["in.jsonl", "out.jsonl"]


def test_a_bad_line_may_be_blanked_and_the_output_stays_locked_when_rewritten(files):
    files.run()
    files.write([*LINES[:2], "", *LINES[3:]])
    with files.opened():
        files.refuses("another job is writing")
    assert [record["line"] for record in files.records()] == [1, 4, 5]


@pytest.mark.parametrize("lines", [['{"prompt": "other"}', *LINES[1:]], LINES[1:], LINES[:-1], []])
def test_answers_to_another_input_are_left_alone(files, lines):
    files.run()
    files.write(lines)
    files.refuses("has an answer for line")


@pytest.mark.parametrize(
    "content",
    [b"notes", b"notes\n", b'{"prompt": "a"}', b'{"version":1,"line":1,"x":2}', b"\0" * 100_000],
    ids=range(5),
)
def test_a_file_that_is_not_ours_is_left_alone(files, content):
    files.output.write_bytes(content)
    files.refuses("line 1 is not a record .* Name another file")


def test_a_doubled_damaged_or_newer_output_is_left_alone(files):
    files.run()
    whole = files.output.read_bytes()
    for content, message in [
        (whole * 2, "two records for line 1"),
        (whole + whole[:60] + b"\n", "line 5 is not a record .* Delete that line"),
        (whole.replace(b'"version":1', b'"version":3'), "a newer warmlane"),
    ]:
        files.output.write_bytes(content)
        files.refuses(message)


def test_records_of_the_first_release_resume_untouched(files):
    lines = ['{"messages": [{"role": "user"}]}', '{"custom_id": "a"}', '{"custom_id": "a"}']
    files.write(lines)
    answer = '"response":{"text":"Hi","finish":{"reason":"FINISH_REASON_END_OF_TEXT"}}'
    error = '"error":{"reason":"INVALID_FIELD","message":"no."}'
    stored = ""
    for number, (line, result) in enumerate(zip(lines, [answer, error, error], strict=True), 1):
        digest = hashlib.sha256(line.encode()).hexdigest()[:16]
        stored += f'{{"version":1,"line":{number},"line_digest":"{digest}","id":null,{result}}}\n'
    files.output.write_text(stored)
    assert files.run() == [] and files.output.read_text() == stored


def test_a_repeated_custom_id_stops_the_job_even_if_the_first_has_its_record(files):
    lines = [json.dumps({"custom_id": name}) for name in ("a", "b", None, None, "b", "a")]
    files.write(lines[:4])
    assert len(files.run()) == 4
    files.write(lines)
    files.refuses("line 5 has the same custom_id as line 2")


def test_paths_that_cannot_work_are_refused(files, tmp_path):
    source, output = files.source, files.output
    os.link(source, link := tmp_path / "link")
    os.mkfifo(pipe := tmp_path / "pipe")
    for files.source, files.output, message in [
        (source, link, "is the input"),
        (pipe, output, "not a regular file"),
        (tmp_path, output, "not a regular file"),
        (source, pipe, "not a regular file"),
        (source, tmp_path / "missing/out", "there is no folder"),
        (tmp_path / "missing", output, "No such file"),
    ]:
        with pytest.raises(UserError, match=message):
            files.run()
    assert not output.exists()


def test_a_file_that_changes_under_the_job_stops_it(files):
    files.write([json.dumps({"prompt": letter * 100_000}) for letter in "ab"])
    with files.opened() as (pending, output):
        files.write(LINES)
        with pytest.raises(UserError, match="changed while the job ran"):
            list(pending)
        files.output.unlink()
        with pytest.raises(UserError, match="changed or moved"):
            output.append(b"")
