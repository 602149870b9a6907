import pytest
from click.testing import CliRunner

from bayestrees.cli import app
from bayestrees.cli.inputs import read_test_table, read_training_table
from bayestrees.data.options import ReadOptions


def read_csv_text(tmp_path, text, task=None):
    (tmp_path / "t.csv").write_text(text)
    options = {"target": "y", "task": task, "family": "auto"}
    options |= dict.fromkeys(["groups", "time", "exposure"])
    return read_training_table(tmp_path / "t.csv", [], ReadOptions(), options)


@pytest.mark.parametrize(
    ("labels", "positive"),
    [("yes no", "yes"), ("Yes no", "yes"), ("TRUE FALSE", "TRUE"), ("1 0", "1"), ("1.0 2", "2")],
)
@pytest.mark.parametrize("step", [1, -1])
def test_positive_class_is_reported(tmp_path, capsys, labels, positive, step):
    rows = "".join(f"5,{label}\n" for label in labels.split()[::step])
    table = read_csv_text(tmp_path, "x,Y\n" + rows)
    assert (table.task, str(max(table.y))) == ("classification", positive)
    assert f"the positive class is '{positive}'" in capsys.readouterr().out


def test_rows_with_missing_target_are_dropped_and_counted(tmp_path, capsys):
    table = read_csv_text(tmp_path, "x,y\n1,0\n2,\n3,1\n", task="regression")
    assert table.y.to_dict() == {0: 0.0, 2: 1.0}
    captured = capsys.readouterr()
    assert "1 row(s) of t.csv have no 'y' and are left out, first data row 2" in captured.err
    assert "Regression of 'y'" in captured.out


def test_test_table_uses_training_spellings(tmp_path):
    table = read_csv_text(tmp_path, "code,y\n007,no\nA1,yes\n")
    (tmp_path / "test.csv").write_text("Y ;Code;remark\n YES;007;x\nNo;007;x\n")
    X, y = read_test_table(tmp_path / "test.csv", table, ReadOptions())
    assert X.to_dict("list") == {"code": ["007", "007"]}
    assert y.tolist() == ["yes", "no"]


@pytest.mark.parametrize("command", ["compare", "fit"])
@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (None, [], "does not exist"),
        ("", [], "empty"),
        ("x,z\n1,2\n", [], "no column 'y'"),
        ("y\n1\n2\n", [], "no column to predict 'y' from"),
        ("x,y\n1,a\n2,a\n", [], "only one class"),
        ("x,y\n1,\n2,\n", [], "empty in every row"),
        ("x,y\n1,a\ninf,b\n", [], "row 3 is infinite"),
        ("x,y\n01/02/2024,a\n", [], "--date-order"),
        ("x,y\n01/13/2024,a\n", ["--date-order", "dmy"], "not a date in dmy order"),
        ("x,y\n1,a\n", ["--delimiter", "ab"], "one ASCII character"),
    ],
)
def test_invalid_input_exits_with_one_error(tmp_path, command, text, flags, message):
    data_path, output_path = tmp_path / "t.csv", tmp_path / "out"
    if text is not None:
        data_path.write_text(text)
    arguments = [command, str(data_path), "--target", "y", "--out", str(output_path), *flags]
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 2
    assert message in result.stderr.partition("Error: ")[2]
    assert not output_path.exists()
