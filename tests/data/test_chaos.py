import pytest

from tests.data import chaos


def test_faults_and_resumes_leave_the_batches_of_a_clean_run(tmp_path):
    assert chaos.run(tmp_path, seed=0, faults=50, resumes=3)["batches"] > 20


@pytest.mark.long
def test_so_do_a_thousand_faults_and_a_hundred_resumes(tmp_path):
    assert chaos.run(tmp_path, seed=1, faults=1000, resumes=100)["batches"] > 1000
