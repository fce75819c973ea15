import numpy as np

from joiner.planning.simulation.scoring import default_score, score_by_plugin


def test_the_planners_shortcut_gives_the_score_of_the_two_plugins():
    free_fraction = np.random.default_rng(0).uniform(size=(2, 1000))

    assert np.allclose(default_score(free_fraction), score_by_plugin(free_fraction))
