"""Write rats_vilmann.csv: eight planar landmarks on the skulls of 18 rats, each at eight ages.

Credit: Vilmann's X-rays, published by Bookstein (1991); `rats` in the R package shapes, GPL 2.
The columns are rat, day, x1, y1, ..., x8, y8.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from sources import OutputFiles, read_r_object, run_download_script

URL = "https://raw.githubusercontent.com/cran/shapes/master/data/rats.rda"


def prepare_files(path: Path) -> OutputFiles:
    rats = read_r_object(path, "rats")  # a list, whose x has the axes (landmark, coordinate, skull)
    skulls = np.moveaxis(np.asarray(rats["x"], dtype=float), -1, 0)
    columns = [f"{axis}{k + 1}" for k in range(skulls.shape[1]) for axis in "xy"]
    table = pd.DataFrame(skulls.reshape(len(skulls), -1), columns=columns)
    table.insert(0, "day", np.asarray(rats["time"], dtype=int))
    table.insert(0, "rat", np.asarray(rats["no"], dtype=int))
    return {"rats_vilmann.csv": table}


if __name__ == "__main__":
    run_download_script(__doc__, URL, prepare_files)
