"""Write grape_visits.csv and grape_baseline.csv: 1,115 visual fields of 263 eyes with glaucoma.

Credit: GRAPE (Huang et al., 2023, doi:10.1038/s41597-023-02424-4), CC BY 4.0. The source is its workbook
"VF and clinical information.xlsx".
Read the visits with subject="eye_id", time="years", and the vf_ columns as features, less the blind spot
(vf_21 and vf_32). A sensitivity of -1 is the floor. Split by `subject`, since a patient has two eyes.
"""

from pathlib import Path

import pandas as pd
from sources import OutputFiles, run_download_script

URL = "https://ndownloader.figshare.com/files/41670009"
PHOTO_COLUMNS = ["photo", "device", "resolution"]
FIELD_COLUMNS = [f"vf_{point}" for point in range(61)]
VISIT_COLUMNS = ["subject", "eye", "visit", "years", "iop", *PHOTO_COLUMNS, *FIELD_COLUMNS]
BASELINE_COLUMNS = [
    *("subject", "eye", "age_baseline", "sex", "iop", "cct", "total_visits"),
    *("prog_plr2", "prog_plr3", "prog_md", "glaucoma_type"),
    *("rnfl_mean", "rnfl_s", "rnfl_n", "rnfl_i", "rnfl_t", *PHOTO_COLUMNS),
]


def read_sheet(path: Path, sheet: str, names: list[str]) -> pd.DataFrame:
    """Read the first columns of `sheet`. Its header has two rows, so `names` replaces it."""
    table = pd.read_excel(path, sheet_name=sheet, header=None, skiprows=2, na_values="/").dropna(how="all")
    if table.shape[1] < len(names) or not table[1].isin(["OD", "OS"]).all():
        raise ValueError(f"The sheet {sheet} of {path} is not laid out as GRAPE's: check the file.")
    table = table.iloc[:, : len(names)].set_axis(names, axis=1).astype({"subject": int})
    table.insert(0, "eye_id", table["subject"].astype(str) + "_" + table["eye"])
    return table


def prepare_files(path: Path) -> OutputFiles:
    """Build one table of visits, and one of eyes."""
    return {
        "grape_visits.csv": read_sheet(path, "Follow-up", VISIT_COLUMNS),
        "grape_baseline.csv": read_sheet(path, "Baseline", BASELINE_COLUMNS),
    }


if __name__ == "__main__":
    run_download_script(__doc__, URL, prepare_files)
