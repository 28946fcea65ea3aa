"""Score maps: their schema, their GeoTIFF and Zarr formats, and the export of detections."""
