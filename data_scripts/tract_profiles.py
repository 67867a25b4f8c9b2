"""Write dti_ms.csv: diffusion profiles along two tracts, in 382 scans of patients with multiple sclerosis
and of controls.

Credit: Goldsmith et al. (2011); `DTI` in the R package refund, GPL 2 or later. The data were collected at
Johns Hopkins University and the Kennedy-Krieger Institute.
Read it with subject="ID", time="visit.time" (days), and the cca_ and rcst_ columns as features.
"""

from pathlib import Path

from sources import OutputFiles, read_r_object, run_download_script

URL = "https://raw.githubusercontent.com/cran/refund/master/data/DTI.RData"


def prepare_files(path: Path) -> OutputFiles:
    """Read the scans, with the metadata columns before the profiles."""
    scans = read_r_object(path, "DTI")
    return {"dti_ms.csv": scans[sorted(scans, key=lambda name: name.startswith(("cca_", "rcst_")))]}


if __name__ == "__main__":
    run_download_script(__doc__, URL, prepare_files)
