import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure


@pytest.fixture
def ax():
    """An axis that is rendered afterwards, since matplotlib finds some faults only then."""
    figure = Figure(figsize=(3, 2), dpi=40)
    yield figure.subplots()
    FigureCanvasAgg(figure).draw()
