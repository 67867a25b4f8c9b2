"""Write aids.csv: 1,405 CD4 counts (square roots) and the deaths of 467 patients in a trial of two drugs.

Credit: Goldman et al. (1996); `aids` in the R package JM, GPL 2 or later.
Read it with subject="patient", time="obstime", features=["CD4"], event_time="Time", event="death".
"""

from sources import read_r_object, run_download_script

URL = "https://raw.githubusercontent.com/cran/JM/master/data/aids.rda"

if __name__ == "__main__":
    run_download_script(__doc__, URL, lambda path: {"aids.csv": read_r_object(path, "aids")})
