"""Writers of the formats that jaxpet only reads: DICOM, the mMR's list mode and PETSIRD."""

import dataclasses

import numpy as np
import petsird
import pydicom
from petsird.helpers import generator


def write_dicom(folder, volume, corner, steps, series="1.2.3", **tags):
    """`steps` holds the (left, posterior, superior) from one slice, row and column to the next."""
    folder.mkdir(exist_ok=True)
    steps = np.array(steps, float)
    sides = np.linalg.norm(steps, axis=1)
    for index, plane in enumerate(volume):
        file = pydicom.Dataset()
        file.SOPClassUID, file.SeriesInstanceUID = pydicom.uid.PositronEmissionTomographyImageStorage, series
        file.ImagePositionPatient = (corner + index * steps[0]).round(4).tolist()
        file.ImageOrientationPatient = np.append(steps[2] / sides[2], steps[1] / sides[1]).round(6).tolist()
        file.PixelSpacing = sides[1:].round(6).tolist()
        file.RescaleSlope, file.RescaleIntercept = 0.5 ** (index % 3), -1024
        file.set_pixel_data(((plane + 1024) * 2 ** (index % 3)).astype(np.uint16), "MONOCHROME2", 16)
        file.update({"Modality": "PT"} | tags)
        # Names say nothing of the order.
        file.save_as(folder / f"{series}-{7 * index % 11}", enforce_file_format=True)
    return folder


def write_mmr(folder, words):
    np.asarray(words, "<u4").tofile(folder / "scan.l")
    (folder / "scan.l.hdr").write_text(
        "!INTERFILE:=\n!originating system:=2008\n%SMS-MI version number:=3.4\nname of data file:=scan.l\n"
        f"%patient orientation:=FFS\n%total listmode word counts:={len(words)}\n%number of projections:=344\n"
        "%LM event and tag words format (bits):=32\nisotope gamma halflife (sec):=6586.2\n"
    )
    return folder / "scan.l.hdr"


# Three rings of 12 blocks of 4 crystals, and a half ring inside them with other time-of-flight bins.
RING = dataclasses.replace(
    generator.mtype0_def,
    radius=140.0,
    crystal_length=(20.0, 18.0, 20.0),
    num_crystals_per_module=(1, 4, 3),
    num_modules_along_ring=12,
    num_modules_along_axis=1,
    number_of_tof_bins=9,
    tof_resolution=50.0,
    number_of_event_energy_bins=2,
)
INSERT = dataclasses.replace(
    generator.mtype1_def,
    radius=110.0,
    crystal_length=(10.0, 18.0, 20.0),
    num_crystals_per_module=(1, 2, 2),
    num_modules_along_ring=5,
    tof_resolution=50.0,
)


def petsird_header(*modules):
    """From the package's own generator, with uneven efficiencies, for a patient who lies feet first."""
    scanner, rng = generator.get_scanner_info(modules), np.random.default_rng(0)
    stored = scanner.detection_efficiencies
    stored.detection_bin_efficiencies = [
        rng.uniform(0.5, 1.5, len(v)).tolist() for v in stored.detection_bin_efficiencies
    ]
    for entry in (
        entry for row in stored.module_pair_efficiencies_vectors for vector in row for entry in vector
    ):
        entry.values = rng.uniform(0.5, 1.5, np.shape(entry.values)).tolist()
    scanner.delayed_event_policy = petsird.CoincidencePolicy.REJECT_HIGHER_MULTIPLES
    exam = petsird.ExamInformation()
    exam.patient_orientation.patient_gantry_relationship_code_sequence.code_value = "102541007"
    return petsird.Header(scanner=scanner, exam=exam)


def event_block(start_ms, stop_ms, prompts, delayed=()):
    """Events are rows of first kind, second kind, their two detection bins, and the time-of-flight bin."""

    def nested(rows):
        lists = [[[]], [[], []]]
        for first, second, *bins, tof in np.asarray(rows, int).tolist():
            lists[first][second].append(petsird.CoincidenceEvent(detection_bins=bins, tof_idx=tof))
        return lists

    interval = petsird.TimeInterval(start=start_ms, stop=stop_ms)
    block = petsird.EventTimeBlock(
        time_interval=interval, prompt_events=nested(prompts), delayed_events=nested(delayed)
    )
    return petsird.TimeBlock.EventTimeBlock(block)


def write_petsird(path, header, blocks):
    with petsird.BinaryPETSIRDWriter(str(path)) as writer:
        writer.write_header(header)
        writer.write_time_blocks(blocks)
    return path


def detection_bins_xyz(header, kind):
    """The middle of each detection bin's crystal, by the package's own helpers."""
    from petsird.helpers import expand_detection_bins, geometry, get_num_detection_bins

    bins = expand_detection_bins(header.scanner, kind, range(get_num_detection_bins(header.scanner, kind)))
    boxes = (geometry.get_detecting_box(header.scanner, kind, bin) for bin in bins)
    return np.array([np.mean([corner.c for corner in box.corners], axis=0) for box in boxes])
