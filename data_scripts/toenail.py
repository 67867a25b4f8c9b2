"""Write toenail.csv: a trial of two treatments of toenail infection, with 1,908 binary outcomes.

Credit: De Backer et al. (1998); `toenail` in the R package lme4, GPL 2 or later.
"""

from sources import read_r_object, run_download_script

URL = "https://raw.githubusercontent.com/cran/lme4/master/data/toenail.rda"

if __name__ == "__main__":
    run_download_script(__doc__, URL, lambda path: {"toenail.csv": read_r_object(path, "toenail")})
