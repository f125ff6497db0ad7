import pytest

from overlaptrace.model.gate_settings import GateSettings
from overlaptrace.output.regression.calibration import settings_text
from overlaptrace.regression.calibration import calibrate_result
from overlaptrace.settings import load_settings
from overlaptrace.support.errors import InputError
from tests.regression.results import Step, overlaps, steady, varying

# Mean 60, standard deviation exactly 3.
RUN = overlaps(57, 57, 57, 57, 60, 63, 63, 63, 63)


def calibrate(run, drop=6, **options):
    return calibrate_result(run, GateSettings(), drop=drop, **options)


def test_tolerances_follow_the_spread():
    overlap, exposed, step_time = calibrate(RUN, launches=8).noise
    assert (overlap.spread, exposed.spread, step_time.spread) == pytest.approx((3, 7.5, 0))
    # The error of a change is half the spread at 8 a side, and the gate needs a t of 3.18.
    assert (overlap.tolerance, exposed.tolerance, step_time.tolerance) == (4.8, 12, 5)


def test_a_spread_from_few_launches_is_trusted_less():
    # The same spread, but t is 6.965 at 1 % for 3 launches: 10.4 points, rounded up.
    assert calibrate(overlaps(57, 60, 63), launches=8).noise[0].tolerance == 11


def test_a_smaller_fall_takes_more_launches():
    counts = [calibrate(RUN, drop).launches for drop in (30, 6, 3)]
    # Guenther's rule: 2 (2.71 + 1.28)² (3 / drop)² + 2.71² / 4 is 9.8 and 33.7.
    assert counts == [5, 10, 34]


def test_a_quiet_machine_keeps_the_default_tolerances():
    found = calibrate(steady(Step(), Step(), launches=10))
    assert [noise.tolerance for noise in found.noise] == [3, 5, 5, 3, 5]
    assert not found.warnings


def test_the_printed_settings_can_be_loaded(tmp_path):
    path = tmp_path / "overlaptrace.toml"
    path.write_text(settings_text(calibrate(RUN, launches=8)))
    expected = GateSettings(
        launches=8,
        overlap_tolerance=4.8,
        exposed_tolerance=12,
        drift=0,
        exposed_drift=7.5,
        overlap_drift=3,
    )
    assert load_settings(path).gate == expected


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (steady(launches=2), "at least 3"),
        (varying(Step(), Step(), Step(0, 0)), "without communication"),
    ],
)
def test_what_cannot_be_calibrated(run, reason):
    with pytest.raises(InputError, match=reason):
        calibrate(run)


def test_a_job_without_communication_is_calibrated_for_its_step_time():
    (noise,) = calibrate(varying(*(Step(0, 0, time) for time in (90, 100, 110)))).noise
    assert (noise.setting, noise.spread) == ("step_time_tolerance", pytest.approx(10))
