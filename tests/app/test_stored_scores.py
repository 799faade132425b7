"""Uncertainty scores that an earlier release has stored stay valid, since scoring a folder again takes hours."""

import lowmem
from lowmem_app.tasks.active_learning import UncertaintyScoring


def test_a_score_depends_on_the_text_that_863341d_made_of_the_settings(tmp_path):
    settings = {"labels": "Gefäß", "clicks": "labels", "network": "UNet", "intensity": "-175,250"}
    state = UncertaintyScoring(lowmem.load_model("vessels", settings, tmp_path), samples=5)._model_state()
    assert state.partition(" ")[2] == (
        '{"labels":{"Gefäß":1},"spacing":[1.5,1.5,1.5],"roi_size":[96,96,96],"intensity":[-175.0,250.0],'
        '"network":{"_target_":"UNet"},"padding":"edge","clicks":"labels","seed":0} 5'
    )
