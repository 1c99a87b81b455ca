import pytest

from sb3_sca.utils.files import reserve_output_directory


def write_result(directory, content, owner="task", overwrite=False):
    with reserve_output_directory(directory, owner, overwrite, "result.csv"):
        (directory / "result.csv").write_text(content)


def test_only_the_same_owner_replaces_a_result(tmp_path):
    write_result(tmp_path, "first")
    write_result(tmp_path, "second")
    with pytest.raises(ValueError, match="another task"):
        write_result(tmp_path, "third", owner="other")
    assert (tmp_path / "result.csv").read_text() == "second"


def test_an_edited_result_is_replaced_only_with_overwrite(tmp_path):
    write_result(tmp_path, "first")
    (tmp_path / "result.csv").write_text("edited")
    with pytest.raises(ValueError, match=r"result\.csv was edited.*--overwrite"):
        write_result(tmp_path, "second")
    assert (tmp_path / "result.csv").read_text() == "edited"
    write_result(tmp_path, "second", overwrite=True)
    write_result(tmp_path, "third")


def test_a_command_that_fails_before_writing_keeps_an_edit_protected(tmp_path):
    write_result(tmp_path, "first")
    (tmp_path / "result.csv").write_text("edited")
    with pytest.raises(KeyboardInterrupt), reserve_output_directory(tmp_path, "task", True, "result.csv"):
        raise KeyboardInterrupt
    with pytest.raises(ValueError, match="was edited"):
        write_result(tmp_path, "second")


def test_a_killed_command_can_be_repeated(tmp_path):
    reserve_output_directory(tmp_path, "task", False, "result.csv")  # the context never exits
    (tmp_path / "result.csv").write_text("partial")
    write_result(tmp_path, "complete")
