"""Write prothro.csv: 2,968 prothrombin indices and the deaths of 488 patients in a trial of prednisone.

Credit: Andersen et al. (1993); `prothro` in the R package JM, GPL 2 or later.
Read it with subject="id", time="time", features=["pro"], event_time="Time", event="death".
"""

from sources import read_r_object, run_download_script

URL = "https://raw.githubusercontent.com/cran/JM/master/data/prothro.rda"

if __name__ == "__main__":
    run_download_script(__doc__, URL, lambda path: {"prothro.csv": read_r_object(path, "prothro")})
