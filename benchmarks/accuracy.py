"""Run every accuracy suite beside its peers: other acquisitions, detection, materials and novelty."""

from benchmarks import detection_quality, material_quality, novelty_quality, transfer_quality

if __name__ == "__main__":
    for suite in (transfer_quality, detection_quality, material_quality, novelty_quality):
        suite.main()
