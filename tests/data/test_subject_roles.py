import json

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal, assert_series_equal

from pyromix.cli.arguments import build_parser
from pyromix.cli.inputs import read_data
from pyromix.data import Cohort, as_time, read_cohort

ROLES = {"event_time": "end", "event": "status", "treatment": "arm", "group": "centre"}


@pytest.fixture
def frame():
    visits = pd.DataFrame({"ID": list("CAABBBC"), "t": [0, 0, 2, 1, 3, 5, 4], "y": [1, 2, 3, 4, 5, 6, 7]})
    subjects = {
        "ID": list("ABC"),
        "end": [2.5, 5, 6],
        "status": [2, 1, 0],
        "arm": ["drug", "Placebo", "drug"],
        "centre": [10, 10, 7],
    }
    return visits.merge(pd.DataFrame(subjects))


def build_cohort(frame, **options):
    return Cohort.from_frame(frame, **{"subject": "ID", "time": "t"} | ROLES | options)


def get_events(cohort):
    return cohort.events[["time", "lower", "cause"]].to_numpy().tolist()


def assert_same_roles(actual, expected):
    assert_frame_equal(actual.events, expected.events, check_names=False)
    assert_series_equal(actual.treatment, expected.treatment, check_names=False)
    assert_series_equal(actual.group, expected.group, check_names=False)


def test_roles_are_reduced_by_subject(frame):
    frame.loc[1, list(ROLES.values())] = None
    cohort = build_cohort(frame, interval_censored=[1])
    assert cohort.features == ("y",)
    assert get_events(cohort) == [[2.5, 2.5, 2], [5, 3, 1], [6, 6, 0]]
    assert (cohort.layout["causes"], cohort.layout["arms"]) == (["1", "2"], ["Placebo", "drug"])
    assert cohort.treatment.cat.codes.tolist() == [1, 0, 1]
    assert cohort.group.to_dict() == {"A": "10", "B": "10", "C": "7"}
    assert "events: 'censored': 1, '1': 1, '2': 1; arms: 'Placebo': 1, 'drug': 2; groups: 2" in repr(cohort)


@pytest.mark.parametrize(
    ("statuses", "options", "causes", "expected"),
    [
        (["transplant", "death", "Alive"], {}, ["death", "transplant"], [2, 1, 0]),
        ([True, True, False], {}, ["1"], [1, 1, 0]),
        (["1.0", "0.0", "0"], {}, ["1"], [1, 0, 0]),
        (["yes", "no", "no"], {}, ["yes"], [1, 0, 0]),
        ([2, 2, 1], {"censored": 1}, ["2"], [1, 1, 0]),
        ([0, 0, 1], {"censored": 1}, ["0"], [1, 1, 0]),
        ([2, 2, 1], {"censored": 0}, ["1", "2"], [2, 2, 1]),
        (["death", "lost", "alive"], {"censored": ["alive", "lost"]}, ["death"], [1, 0, 0]),
    ],
)
def test_status_codings_survive_a_round_trip(frame, statuses, options, causes, expected):
    frame["status"] = frame["ID"].map(dict(zip("ABC", statuses, strict=True)))
    cohort = build_cohort(frame, **options)
    assert (cohort.layout["causes"], cohort.events["cause"].tolist()) == (causes, expected)
    layout = json.loads(json.dumps(cohort.layout))
    assert_same_roles(Cohort.from_frame(cohort.to_frame(), like=layout), cohort)


def test_value_labels_name_the_causes_and_arms(frame):
    frame["arm"] = frame["arm"].map({"drug": 1, "Placebo": 2})
    frame.attrs["value_labels"] = {
        "status": {"0": "in remission", "1": "relapse", "2": "death"},
        "arm": {"1": "new", "2": "old"},
    }
    cohort = build_cohort(frame, nonterminal=1, control=2)
    assert cohort.events["cause"].tolist() == [2, 1, 0]
    assert [cohort.layout[key] for key in ("causes", "nonterminal", "arms")] == [
        ["relapse", "death"],
        ["relapse"],
        ["old", "new"],
    ]


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"end": [6, 2.5, 2.5, 4, 4, 4, 6]}, {}, "Subject 'B' has a visit after an event.*nonterminal="),
        ({"end": [6, 1, 1, 4, 4, 4, 6]}, {"nonterminal": 1}, "Subject 'A' has a visit after an event"),
        ({"end": [6, 2.5, 3, 5, 5, 5, 6]}, {}, "Event time 'end' varies within subject 'A'"),
        ({"end": [None, 3, 3, 5, 5, 5, None]}, {}, "Event time 'end' is missing for subject 'C'"),
        ({"end": [6, 3, 3, 0, 0, 0, 6]}, {"nonterminal": True}, "Subject 'B' .* before its first visit"),
        (
            {"end": [6, 3, 3, 1, 1, 1, 6]},
            {"nonterminal": True, "interval_censored": True},
            "Subject 'B' has an interval-censored event",
        ),
        ({"end": "2020-01-31"}, {}, "'end' holds dates, and the visit times are numbers"),
        ({"status": [0, 2, 2, 0, 0, 1, 0]}, {}, "Event 'status' varies within subject 'B'"),
        ({"status": [1, 2, 2, 1, 1, 1, 1]}, {}, "'1', '2', and it is ambiguous which means censored"),
        ({"status": [0, -9, -9, 1, 1, 1, 0]}, {}, "'-9': event= takes 0"),
        ({"status": ["alive", *["Dead"] * 2, *["dead"] * 3, "alive"]}, {}, "differ only in case"),
        ({"CNSR": [1, 0, 0, 0, 0, 0, 1]}, {"event": "CNSR", "features": "y"}, "ambiguous"),
        ({}, {"censored": "alive"}, "censored= is 'alive'"),
        ({}, {"nonterminal": "dementia"}, "no cause 'dementia'"),
        ({}, {"event": None, "features": "y"}, "event_time= needs event="),
        ({}, {"time": None, "features": "y"}, "needs visit times"),
        ({"arm": list("aabbbba")}, {}, "Treatment 'arm' varies within subject 'A'"),
        ({"arm": list("aaabbba")}, {}, "name the reference arm in control="),
        ({}, {"control": "sham"}, "no arm 'sham'"),
        ({"centre": [1, 1, 1, 1, 1, 1, 2]}, {}, "Group 'centre' varies within subject 'C'"),
        ({"centre": ["07", "7", "7", "1", "1", "1", "07"]}, {}, "may be the same group"),
        ({}, {"covariates": "arm"}, "named in treatment= and in covariates="),
    ],
)
def test_invalid_roles_are_rejected(frame, changes, options, message):
    with pytest.raises(ValueError, match=message):
        build_cohort(frame.assign(**changes), **options)


def test_event_dates_are_on_the_scale_of_visit_dates(read_content):
    content = (
        "ID,date,y,end,dead\nA,31/01/2020,1,15/06/2021,1\nA,01/02/2021,2,,\nB,01/03/2020,3,20/03/2020,0\n"
    )
    options = {"subject": "ID", "time": "date", "event_time": "end", "event": "dead"}
    cohort = read_content(content, **options)
    assert cohort.events["time"].tolist() == as_time(["2021-06-15", "2020-03-20"]).tolist()
    assert_frame_equal(Cohort.from_frame(cohort.to_frame(), like=cohort).events, cohort.events)
    with pytest.raises(ValueError, match="holds numbers, and the visit times are dates"):
        read_content("ID,date,y,end,dead\nA,2020-01-31,1,400,1\n", **options)


def test_wide_table_has_the_same_roles(frame, read_content):
    content = (
        "ID,t_1,t_2,t_3,y_1,y_2,y_3,t_end,status,arm,centre\n"
        "A,0,2,,2,3,,2.5,2,drug,10\nB,1,3,5,4,5,6,5,1,Placebo,10\nC,0,4,,1,7,,6,0,drug,7\n"
    )
    options = {"subject": "ID", "time": "t", "features": "y", "wide": True, "event_time": "t_end"}
    assert_same_roles(read_content(content, **ROLES | options), build_cohort(frame))


def test_arrays_are_by_visit_or_by_id(frame):
    by_id = frame.groupby("ID").first()
    for source in (frame, by_id):
        roles = {role: source[name] for role, name in ROLES.items()}
        cohort = Cohort.from_arrays(frame[["y"]], subject=frame["ID"], time=frame["t"], **roles)
        assert_same_roles(cohort, build_cohort(frame))
    assert_same_roles(Cohort.from_frame(cohort.to_frame(), like=cohort), cohort)


def test_new_data_keep_the_codes_and_may_lack_events(frame):
    cohort = build_cohort(frame, nonterminal=True)
    new = frame[frame["ID"] == "A"]
    parsed = Cohort.from_frame(new.assign(arm="DRUG"), like=cohort)
    assert (parsed.events["cause"].item(), parsed.treatment.cat.codes.item()) == (2, 1)
    parsed = Cohort.from_frame(new.drop(columns=["end", "status", "centre"]), like=cohort)
    assert (parsed.events, parsed.group) == (None, None)
    with pytest.raises(ValueError, match="no column 'status'"):
        Cohort.from_frame(new.drop(columns="status"), like=cohort)
    for name in ("status", "arm"):
        with pytest.raises(ValueError, match=r"Subject 'A' has the .* '3'"):
            Cohort.from_frame(new.assign(**{name: 3}), like=cohort)


def test_subset_selects_and_censors(frame):
    cohort = build_cohort(frame)
    resample = cohort.subset(positions=[2, 0, 0])
    assert resample.events["cause"].to_dict() == {"C": 0, "A": 2, "A#2": 2}
    assert resample.treatment.cat.categories.tolist() == ["Placebo", "drug"]
    assert resample.group.tolist() == ["7", "10", "10"]
    assert get_events(cohort.subset(until=4.5)) == [[2.5, 2.5, 2], [4.5, 4.5, 0], [4.5, 4.5, 0]]
    assert get_events(cohort.subset(until=[2.5, 0, 1])) == [[2.5, 2.5, 2], [1, 1, 0]]
    at_visits = build_cohort(frame, interval_censored=True).subset(until=4.5)
    assert get_events(at_visits) == [[2.5, 2, 2], [3, 3, 0], [4, 4, 0]]
    early = cohort.subset(visits=np.asarray(cohort.time) < 4)
    assert get_events(early) == get_events(cohort)
    assert get_events(early.censor_at_last_visit()) == [[2, 2, 0], [3, 3, 0], [0, 0, 0]]


@pytest.mark.parametrize(
    ("changes", "options"),
    [({"end": 9}, {}), ({"centre": 1}, {}), ({}, {"control": "drug"}), ({}, {"nonterminal": True})],
)
def test_fingerprint_depends_on_the_roles(frame, changes, options):
    changed = build_cohort(frame.assign(**changes), **options)
    assert repr(list(changed.iterate_tables())) != repr(list(build_cohort(frame).iterate_tables()))


def test_command_line_reads_the_roles(frame, tmp_path):
    frame.to_csv(path := tmp_path / "visits.csv", index=False)
    arguments = "--subject ID --time t --event-time end --event status --treatment arm --group centre"
    arguments += " --control drug --nonterminal --interval-censored 1"
    cohort = read_data(build_parser().parse_args(["fit", str(path), *arguments.split()]))
    options = {"control": "drug", "nonterminal": True, "interval_censored": 1}
    assert cohort.layout == read_cohort(path, subject="ID", time="t", **ROLES, **options).layout
    assert_same_roles(cohort, build_cohort(frame, **options))
    assert cohort.layout["nonterminal"] == ["1", "2"]
