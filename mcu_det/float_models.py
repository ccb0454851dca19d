"""Import a float model, quantize it to int8 with calibration images, and check the result against the source."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from mcu_det.calibration import list_calibration_images, load_calibration_inputs, sample_evenly
from mcu_det.converters.detection.description import Description, read_description
from mcu_det.converters.errors import CheckFailedError
from mcu_det.converters.importers.description_checks import check_head, check_normalization
from mcu_det.converters.importers.image_input import ImageSize
from mcu_det.converters.importers.sources import (
    SourceModel,
    check_format,
    is_float_source,
    is_qdq_source,
    open_source_model,
    read_embedded_description,
    select_head_outputs,
)
from mcu_det.converters.ir.graph import Graph
from mcu_det.converters.model import Model, prepare_model
from mcu_det.converters.passes.float.convolution_view import ConvolutionView
from mcu_det.converters.passes.pipelines import optimize_float_graph
from mcu_det.converters.quantize.box_decoding import DescribedGraph, extract_box_decoding, extract_yolov5_decoding
from mcu_det.converters.quantize.float_checks import check_float_equivalence, check_quantizable, find_peak_input_indices
from mcu_det.converters.quantize.head_outputs import split_mixed_outputs
from mcu_det.converters.quantize.normalization import infer_normalization
from mcu_det.converters.quantize.output_errors import compute_output_errors, run_int8
from mcu_det.converters.quantize.output_ranges import clip_outputs, compute_output_ranges
from mcu_det.converters.quantize.quality import QualityReport, check_score_levels, explain_failure
from mcu_det.converters.quantize.quantizer import quantize_optimized_graph
from mcu_det.converters.quantize.source_scales import quantize_with_source_scales
from mcu_det.converters.runtime.litert_runner import LiteRtRunner
from mcu_det.converters.runtime.reference import ReferenceInterpreter
from mcu_det.datasets.training_record import read_archived_record
from mcu_det.detection_check import add_detection_results
from mcu_det.normalization_check import check_normalization_on_images
from mcu_det.support.progress import show_status, track_progress

__all__ = ["ImportResult", "RejectedModelError", "import_model", "is_float_source", "quantize_model"]

_OUTPUT_RANGE_IMAGE_COUNT = 48


@dataclass(frozen=True)
class ImportResult:
    model: Model
    quality: QualityReport


class RejectedModelError(CheckFailedError):
    """The int8 `model` is valid, but too inaccurate."""

    def __init__(self, message: str, model: Model) -> None:
        super().__init__(message)
        self.model = model


def import_model(
    path: str | Path,
    describe: str | Path | None = None,
    calib: str | Path | None = None,
    size: ImageSize | None = None,
    outputs: Sequence[str] = (),
) -> ImportResult:
    """Import and quantize the float model at `path`.

    `describe` is a description file, and `calib` an image directory or data set. `size` is the (width, height) for
    symbolic input dimensions, and `outputs` names the tensors or nodes at which to truncate the model.

    Raise InputError if the model cannot be converted, and RejectedModelError if its error exceeds the limits.
    """
    path, describe, calib = Path(path), Path(describe) if describe else None, Path(calib) if calib else None
    check_format(path)
    description = read_description(describe, lambda: read_embedded_description(path, outputs)) if describe else None
    image_paths = list_calibration_images(calib) if calib or not is_qdq_source(path) else []
    with ExitStack() as stack:
        with show_status(f"Reading {path.name}"):
            source = stack.enter_context(open_source_model(path, description, size, outputs))
        result = _quantize_source(select_head_outputs(source), image_paths, calib)
    return replace(result, model=replace(result.model, training_record=read_archived_record(path)))


def quantize_model(graph: Graph, description: Description, image_paths: Sequence[Path]) -> ImportResult:
    """Quantize and check an in-memory float `graph` as `import_model` does, calibrating on `image_paths`."""
    return _quantize_source(
        SourceModel(graph, description, "LiteRT's float kernels", LiteRtRunner(graph).run), image_paths
    )


def _quantize_source(source: SourceModel, image_paths: Sequence[Path], dataset: Path | None = None) -> ImportResult:
    source_description, notes = source.description or Description(), list(source.notes)
    optimized_graph = optimize_float_graph(source.graph)
    check_quantizable(optimized_graph)
    source_description.check_against_graph(optimized_graph)
    check_normalization(optimized_graph, source_description.input)
    if not source_description.input.has_normalization:
        source_description, note = infer_normalization(optimized_graph, source_description)
        notes.append(note)
    inputs = load_calibration_inputs(image_paths, source_description.input, optimized_graph.inputs[0].shape)
    # Never hold out the image that maximizes an output: without it, the ranges would clip high-confidence objects.
    peak_indices = find_peak_input_indices(optimized_graph, track_progress(inputs, "Running the float model"))
    macs = sum(layer.macs for layer in ConvolutionView.list_from_graph(optimized_graph))
    calibration, check_inputs = inputs.split_check_set(peak_indices, macs)
    expected = [source.run(values) for values in track_progress(check_inputs, f"Running {source.runtime}")]
    if not source.scales:  # a QDQ source rounds its activations, so only the int8 model can match it
        check_float_equivalence(optimized_graph, check_inputs, expected, source.runtime)
    check_head(optimized_graph, source_description)
    if dataset:
        check_normalization_on_images(optimized_graph, source_description, image_paths, dataset)

    graph, description = _restructure_outputs(source.graph, optimized_graph, source_description, notes)
    output_ranges = {}
    if source.scales:
        graphs = quantize_with_source_scales(
            graph, source.scales, calibration if image_paths else [], inputs.value_range
        )
        notes.append(
            "The scales of the QDQ model were kept." + " The check used a sample photograph." * (not image_paths)
        )
    else:
        output_ranges = compute_output_ranges(
            graph,
            description,
            track_progress(sample_evenly(calibration, _OUTPUT_RANGE_IMAGE_COUNT), "Finding output ranges"),
        )
        graphs = quantize_optimized_graph(
            graph, calibration, calibration.value_range, track_progress, output_ranges, description
        )
    model = prepare_model(graphs.int8_graph, description)
    check_score_levels(model.graph)
    actual = list(
        run_int8(ReferenceInterpreter(model.graph).run, model.graph, track_progress(check_inputs, "Checking int8"))
    )

    if description is not source_description:
        # The restructured outputs do not exist in the source model, so the float graph is their reference.
        expected = list(map(LiteRtRunner(graph).run, check_inputs))
    quality = QualityReport(
        source.runtime,
        len(calibration) if image_paths else 0,
        len(check_inputs),
        compute_output_errors(graph, [clip_outputs(outputs, output_ranges) for outputs in expected], actual),
        None,
        notes,
    )
    quality = add_detection_results(quality, source, model, image_paths, dataset, macs)
    if quality.find_failure():
        raise RejectedModelError(explain_failure(quality, graphs, check_inputs), model)
    return ImportResult(model, quality)


def _restructure_outputs(
    source_graph: Graph, optimized_graph: Graph, description: Description, notes: list[str]
) -> DescribedGraph:
    """Return the graph and description after splitting mixed outputs and extracting box decoding, where possible.

    Both reduce the quantization error. Each change that is applied is appended to `notes`.
    """
    extracted = extract_yolov5_decoding(optimized_graph, description)
    if not extracted and (split := split_mixed_outputs(source_graph, description)):
        optimized_graph, description = optimize_float_graph(split[0]), split[1]
        notes.append("The combined output was split into separate score and coordinate outputs.")
    if extracted := extracted or extract_box_decoding(optimized_graph, description):
        notes.append("Box decoding was moved from the graph to the description's head.")
    return extracted or (optimized_graph, description)
