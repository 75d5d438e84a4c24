"""Find the marks on a page, from left to right. Ink is above 0."""

import numpy as np
from scipy import ndimage

SIDE = 8


def predict(page: np.ndarray) -> dict[str, np.ndarray]:
    # Widened first, so that a stroke with a small gap is still one mark.
    marks, _ = ndimage.label(ndimage.binary_dilation(page > 0, np.ones((3, 3))))
    found = sorted(ndimage.find_objects(marks * (page > 0)), key=lambda place: place[1].start)
    crops, boxes = np.zeros((len(found), SIDE, SIDE), np.float32), np.zeros((len(found), 4), np.int64)
    for index, (rows, columns) in enumerate(found):
        mark = page[rows, columns]
        crops[index] = ndimage.zoom(mark, np.divide(SIDE, mark.shape), order=1, mode="nearest")
        boxes[index] = rows.start, columns.start, rows.stop, columns.stop
    return {"crops": crops, "boxes": boxes}
