from joblib import parallel_config

from sb3_sca.evaluation.jobs import Job, run_jobs


def test_failed_job_is_reported_and_only_it_is_retried(tmp_path):
    failing = Job("failing", "key", ".json", lambda log_directory: 1 / 0)
    passing = Job("passing", "key", ".json", lambda log_directory: b"1")
    with parallel_config(backend="sequential"):
        failures = run_jobs("Testing", [failing, passing], tmp_path)
        assert list(failures) == ["failing"]
        assert "ZeroDivisionError" in failures["failing"]
        retries = [job._replace(compute=lambda log_directory: b"2") for job in (failing, passing)]
        assert run_jobs("Testing", retries, tmp_path) == {}
    assert failing.get_result_path(tmp_path).read_bytes() == b"2"
    assert passing.get_result_path(tmp_path).read_bytes() == b"1"
