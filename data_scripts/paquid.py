"""Write paquid.csv: cognitive tests of 500 older people, at 2,250 visits.

Credit: the PAQUID study (Letenneur et al., 1994); `paquid` in the R package lcmm, GPL 2 or later.
Read it with subject="ID", time="age", features=["MMSE", "BVRT", "IST", "HIER"].
"""

from sources import read_r_object, run_download_script

URL = "https://raw.githubusercontent.com/cran/lcmm/master/data/paquid.rda"

if __name__ == "__main__":
    run_download_script(__doc__, URL, lambda path: {"paquid.csv": read_r_object(path, "paquid")})
