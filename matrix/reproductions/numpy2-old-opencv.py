from imports import assert_imports

assert_imports("cv2", "multiarray failed to import")
