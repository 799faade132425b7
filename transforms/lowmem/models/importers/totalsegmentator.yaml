# These are the open tasks of TotalSegmentator 2.18. The names, the values and the numbers are those of its authors
# (https://github.com/wasserth/TotalSegmentator), and a test compares them with its own tables.
# `Task` and `Network` in totalsegmentator_tasks.py explain the keys and have the defaults.

tasks:
  totalsegmentator:
    description: Organs, bones, muscles and vessels in CT, at 1.5 mm
    overlap: 0.2
    cropped_by: totalsegmentator_fastest
    trainer: nnUNetTrainerNoMirroring
    zoom: 1.5
    networks:
      - folder: Dataset291_TotalSegmentator_part1_organs_1559subj
        release: v2.0.0-weights
        megabytes: 234
        structures: &organs [spleen, kidney_right, kidney_left, gallbladder, liver, stomach, pancreas,
          adrenal_gland_right, adrenal_gland_left, lung_upper_lobe_left, lung_lower_lobe_left, lung_upper_lobe_right,
          lung_middle_lobe_right, lung_lower_lobe_right, esophagus, trachea, thyroid_gland, small_bowel, duodenum,
          colon, urinary_bladder, prostate, kidney_cyst_left, kidney_cyst_right]
      - folder: Dataset292_TotalSegmentator_part2_vertebrae_1532subj
        release: v2.0.0-weights
        megabytes: 234
        structures: &vertebrae [sacrum, vertebrae_S1, vertebrae_L5, vertebrae_L4, vertebrae_L3, vertebrae_L2,
          vertebrae_L1, vertebrae_T12, vertebrae_T11, vertebrae_T10, vertebrae_T9, vertebrae_T8, vertebrae_T7,
          vertebrae_T6, vertebrae_T5, vertebrae_T4, vertebrae_T3, vertebrae_T2, vertebrae_T1, vertebrae_C7,
          vertebrae_C6, vertebrae_C5, vertebrae_C4, vertebrae_C3, vertebrae_C2, vertebrae_C1]
      - folder: Dataset293_TotalSegmentator_part3_cardiac_1559subj
        release: v2.0.0-weights
        megabytes: 234
        structures: &cardiac [heart, aorta, pulmonary_vein, brachiocephalic_trunk, subclavian_artery_right,
          subclavian_artery_left, common_carotid_artery_right, common_carotid_artery_left, brachiocephalic_vein_left,
          brachiocephalic_vein_right, atrial_appendage_left, superior_vena_cava, inferior_vena_cava,
          portal_vein_and_splenic_vein, iliac_artery_left, iliac_artery_right, iliac_vena_left, iliac_vena_right]
      - folder: Dataset294_TotalSegmentator_part4_muscles_1559subj
        is_peripheral: true
        release: v2.0.0-weights
        megabytes: 234
        structures: &muscles [humerus_left, humerus_right, scapula_left, scapula_right, clavicula_left, clavicula_right,
          femur_left, femur_right, hip_left, hip_right, spinal_cord, gluteus_maximus_left, gluteus_maximus_right,
          gluteus_medius_left, gluteus_medius_right, gluteus_minimus_left, gluteus_minimus_right, autochthon_left,
          autochthon_right, iliopsoas_left, iliopsoas_right, brain, skull]
      - folder: Dataset295_TotalSegmentator_part5_ribs_1559subj
        is_peripheral: true
        release: v2.0.0-weights
        megabytes: 234
        structures: &ribs [rib_left_1, rib_left_2, rib_left_3, rib_left_4, rib_left_5, rib_left_6, rib_left_7,
          rib_left_8, rib_left_9, rib_left_10, rib_left_11, rib_left_12, rib_right_1, rib_right_2, rib_right_3,
          rib_right_4, rib_right_5, rib_right_6, rib_right_7, rib_right_8, rib_right_9, rib_right_10, rib_right_11,
          rib_right_12, sternum, costal_cartilages]

  totalsegmentator_fast:
    description: Organs, bones, muscles and vessels in CT, at 3 mm
    overlap: 0.2
    cropped_by: totalsegmentator_fastest
    trainer: nnUNetTrainer_4000epochs_NoMirroring
    zoom: 3.0
    networks:
      - folder: Dataset297_TotalSegmentator_total_3mm_1559subj
        release: v2.0.0-weights
        megabytes: 135
        structures: [*organs, *vertebrae, *cardiac, *muscles, *ribs]

  totalsegmentator_fastest:
    description: Organs, bones, muscles and vessels in CT, at 6 mm
    overlap: 0.2
    cropped_by: totalsegmentator_fastest
    trainer: nnUNetTrainer_4000epochs_NoMirroring
    zoom: 6.0
    networks:
      - folder: Dataset298_TotalSegmentator_total_6mm_1559subj
        release: v2.0.0-weights
        megabytes: 135
        structures: [*organs, *vertebrae, *cardiac, *muscles, *ribs]

  totalsegmentator_mr:
    description: Organs, bones, muscles and vessels in MR, at 1.5 mm
    modality: MR
    overlap: 0.2
    cropped_by: totalsegmentator_mr_fast
    trainer: nnUNetTrainer_2000epochs_NoMirroring
    zoom: 1.5
    networks:
      - folder: Dataset850_TotalSegMRI_part1_organs_1088subj
        release: v2.5.0-weights
        megabytes: 232
        structures: &organs_mr [spleen, kidney_right, kidney_left, gallbladder, liver, stomach, pancreas,
          adrenal_gland_right, adrenal_gland_left, lung_left, lung_right, esophagus, small_bowel, duodenum, colon,
          urinary_bladder, prostate, sacrum, vertebrae, intervertebral_discs, spinal_cord, heart, aorta,
          inferior_vena_cava, portal_vein_and_splenic_vein, iliac_artery_left, iliac_artery_right, iliac_vena_left,
          iliac_vena_right]
      - folder: Dataset851_TotalSegMRI_part2_muscles_1088subj
        release: v2.5.0-weights
        megabytes: 232
        structures: &muscles_mr [humerus_left, humerus_right, scapula_left, scapula_right, clavicula_left,
          clavicula_right, femur_left, femur_right, hip_left, hip_right, gluteus_maximus_left, gluteus_maximus_right,
          gluteus_medius_left, gluteus_medius_right, gluteus_minimus_left, gluteus_minimus_right, autochthon_left,
          autochthon_right, iliopsoas_left, iliopsoas_right, brain]

  totalsegmentator_mr_fast:
    description: Organs, bones, muscles and vessels in MR, at 3 mm
    modality: MR
    overlap: 0.2
    cropped_by: totalsegmentator_mr_fast
    trainer: nnUNetTrainer_2000epochs_NoMirroring
    zoom: 3.0
    networks:
      - folder: Dataset852_TotalSegMRI_total_3mm_1088subj
        release: v2.5.0-weights
        megabytes: 126
        structures: [*organs_mr, *muscles_mr]

  totalsegmentator_mr_fastest:
    description: Organs, bones, muscles and vessels in MR, at 6 mm
    modality: MR
    overlap: 0.2
    cropped_by: totalsegmentator_mr_fast
    trainer: nnUNetTrainer_2000epochs_NoMirroring
    zoom: 6.0
    networks:
      - folder: Dataset853_TotalSegMRI_total_6mm_1088subj
        release: v2.5.0-weights
        megabytes: 45
        structures: [*organs_mr, *muscles_mr]

  totalsegmentator_v3:
    description: Organs, bones, muscles and vessels in CT, at 1.5 mm, in version 3
    licence: unknown
    overlap: 0.2
    cropped_by: totalsegmentator_fastest
    trainer: nnUNetTrainerNoMirroring
    zoom: 1.5
    networks:
      - folder: Dataset831_TotalSegmentator_part1_organs_1830subj
        release: v3.0.0-weights
        megabytes: 435
        structures: *organs
      - folder: Dataset832_TotalSegmentator_part2_vertebrae_1559subj
        release: v3.0.0-weights
        megabytes: 335
        structures: &vertebrae_v3 [sacrum, vertebrae_L6, vertebrae_L5, vertebrae_L4, vertebrae_L3, vertebrae_L2,
          vertebrae_L1, vertebrae_T12, vertebrae_T11, vertebrae_T10, vertebrae_T9, vertebrae_T8, vertebrae_T7,
          vertebrae_T6, vertebrae_T5, vertebrae_T4, vertebrae_T3, vertebrae_T2, vertebrae_T1, vertebrae_C7,
          vertebrae_C6, vertebrae_C5, vertebrae_C4, vertebrae_C3, vertebrae_C2, vertebrae_C1]
      - folder: Dataset833_TotalSegmentator_part3_cardiac_1830subj
        release: v3.0.0-weights
        megabytes: 334
        structures: *cardiac
      - folder: Dataset834_TotalSegmentator_part4_muscles_1830subj
        is_peripheral: true
        release: v3.0.0-weights
        megabytes: 334
        structures: *muscles
      - folder: Dataset835_TotalSegmentator_part5_ribs_1559subj
        is_peripheral: true
        release: v3.0.0-weights
        megabytes: 335
        structures: *ribs

  totalsegmentator_v3_fast:
    description: Organs, bones, muscles and vessels in CT, at 3 mm, in version 3
    licence: unknown
    overlap: 0.2
    cropped_by: totalsegmentator_fastest
    trainer: nnUNetTrainer_4000epochs_NoMirroring
    zoom: 3.0
    networks:
      - folder: Dataset836_TotalSegmentator_total_3mm_1559subj
        release: v3.0.0-weights
        megabytes: 242
        structures: [*organs, *vertebrae_v3, *cardiac, *muscles, *ribs]

  totalsegmentator_v3_fastest:
    description: Organs, bones, muscles and vessels in CT, at 6 mm, in version 3
    licence: unknown
    overlap: 0.2
    cropped_by: totalsegmentator_fastest
    trainer: nnUNetTrainer_4000epochs_NoMirroring
    zoom: 6.0
    networks:
      - folder: Dataset837_TotalSegmentator_total_6mm_1559subj
        release: v3.0.0-weights
        megabytes: 132
        structures: [*organs, *vertebrae_v3, *cardiac, *muscles, *ribs]

  totalsegmentator_lung_vessels:
    description: Airways, arteries and veins of the lungs in CT
    trainer: nnUNetTrainerSkeletonRecall
    zoom: [0.703125, 0.703125, 1.0]
    cropped_by: totalsegmentator_fast
    cropped_to: &lungs [lung_upper_lobe_left, lung_lower_lobe_left, lung_upper_lobe_right, lung_middle_lobe_right,
      lung_lower_lobe_right]
    networks:
      - folder: Dataset117_lung_airways_arteries_veins_282subj
        release: v2.5.0-weights
        megabytes: 230
        structures: [lung_airways, lung_airways_wall, lung_arteries, lung_veins]

  totalsegmentator_lung_vessels_legacy:
    description: Vessels and airways of the lungs in CT, by the older model
    cropped_by: totalsegmentator_fastest
    cropped_to: *lungs
    networks:
      - folder: Dataset258_lung_vessels_248subj
        release: v2.0.0-weights
        structures: [lung_vessels, lung_trachea_bronchia]

  totalsegmentator_lung_nodules:
    description: The lungs and their nodules in CT
    trainer: nnUNetTrainer_MOSAIC_1k_QuarterLR_NoMirroring
    zoom: [1.5, 1.5, 1.5]
    cropped_by: totalsegmentator_fastest
    cropped_to: *lungs
    networks:
      - folder: Dataset913_lung_nodules
        release: v2.5.0-weights
        megabytes: 765
        structures: [lung, lung_nodules]

  totalsegmentator_pleural_pericard_effusion:
    description: Pleural and pericardial effusions in CT
    folds: []
    cropped_by: totalsegmentator_fastest
    cropped_to: *lungs
    networks:
      - folder: Dataset315_thoraxCT
        release: v2.0.0-weights
        megabytes: 234
        structures: [lung_pleural, pleural_effusion, pericardial_effusion]

  totalsegmentator_trunk_cavities:
    description: The cavities of the chest and the abdomen in CT
    zoom: [1.5, 1.5, 1.5]
    networks:
      - folder: Dataset343_mediastinum_1786subj
        release: v2.5.0-weights
        megabytes: 233
        structures: [abdominal_cavity, thoracic_cavity, pericardium, mediastinum]

  totalsegmentator_breasts:
    description: The breasts in CT
    trainer: nnUNetTrainer_DASegOrd0_NoMirroring
    zoom: [1.5, 1.5, 1.5]
    networks:
      - folder: Dataset527_breasts_1559subj
        release: v2.5.0-weights
        megabytes: 234
        structures: [breast]

  totalsegmentator_liver_vessels:
    description: Vessels and tumours of the liver in CT
    cropped_by: totalsegmentator_fastest
    cropped_to: [liver]
    networks:
      - folder: Dataset008_HepaticVessel
        release: v2.4.0-weights
        megabytes: 230
        structures: [liver_vessels, liver_tumor]

  totalsegmentator_liver_segments:
    description: The segments of the liver in CT
    trainer: nnUNetTrainerNoMirroring
    zoom: [0.8046879768371582, 0.8046879768371582, 1.5]
    cropped_by: totalsegmentator_fastest
    cropped_to: [liver]
    networks:
      - folder: Dataset570_ct_liver_segments
        release: v2.5.0-weights
        megabytes: 230
        structures: &liver_segments [liver_segment_1, liver_segment_2, liver_segment_3, liver_segment_4,
          liver_segment_5, liver_segment_6, liver_segment_7, liver_segment_8]

  totalsegmentator_liver_lesions:
    description: Lesions of the liver in CT
    configuration: 3d_fullres_high
    zoom: [0.75, 0.75, 1.0]
    cropped_by: totalsegmentator_fast
    cropped_to: [liver]
    networks:
      - folder: Dataset591_ct_liver_lesions_842subj
        release: v2.5.0-weights
        megabytes: 231
        structures: [liver_lesions]

  totalsegmentator_kidney_cysts:
    description: Cysts of the kidneys in CT
    trainer: nnUNetTrainer_DASegOrd0_NoMirroring
    zoom: [1.5, 1.5, 1.5]
    cropped_by: totalsegmentator_fastest
    cropped_to: [kidney_left, kidney_right, liver, spleen, colon]
    networks:
      - folder: Dataset789_kidney_cyst_501subj
        release: v2.5.0-weights
        megabytes: 231
        structures: [kidney_cyst_left, kidney_cyst_right]

  totalsegmentator_vertebrae_body:
    description: Vertebral bodies and discs in CT
    trainer: nnUNetTrainer_DASegOrd0
    zoom: 1.5
    networks:
      - folder: Dataset305_vertebrae_discs_1559subj
        release: v2.5.0-weights
        megabytes: 234
        structures: [vertebrae_body, intervertebral_discs]

  totalsegmentator_hip_implant:
    description: Hip implants in CT
    cropped_by: totalsegmentator_fastest
    cropped_to: [femur_left, femur_right, hip_left, hip_right]
    networks:
      - folder: Dataset260_hip_implant_71subj
        release: v2.0.0-weights
        megabytes: 233
        structures: [hip_implant]

  totalsegmentator_cerebral_bleed:
    description: Intracerebral haemorrhage in CT
    cropped_by: totalsegmentator_fastest
    cropped_to: [brain]
    networks:
      - folder: Dataset150_icb_v0
        release: v2.0.0-weights
        megabytes: 326
        structures: [intracerebral_hemorrhage]

  totalsegmentator_ventricle_parts:
    description: The parts of the brain's ventricles in CT
    trainer: nnUNetTrainerNoMirroring
    zoom: [0.4384765625, 0.4345703125, 1.0]
    cropped_by: totalsegmentator_fastest
    cropped_to: [brain]
    networks:
      - folder: Dataset552_ventricle_parts_38subj
        release: v2.5.0-weights
        megabytes: 233
        structures: [ventricle_frontal_horn_left, ventricle_occipital_horn_left, ventricle_body_left,
          ventricle_temporal_horn_left, ventricle_trigone_left, ventricle_frontal_horn_right,
          ventricle_occipital_horn_right, ventricle_body_right, ventricle_temporal_horn_right, ventricle_trigone_right,
          third_ventricle, fourth_ventricle]

  totalsegmentator_head_glands_cavities:
    description: Eyes, glands and cavities of the head in CT
    trainer: nnUNetTrainer_DASegOrd0_NoMirroring
    configuration: 3d_fullres_high
    zoom: [0.75, 0.75, 1.0]
    cropped_by: totalsegmentator_fastest
    cropped_to: [skull]
    networks:
      - folder: Dataset775_head_glands_cavities_492subj
        release: v2.3.0-weights
        megabytes: 231
        structures: [eye_left, eye_right, eye_lens_left, eye_lens_right, optic_nerve_left, optic_nerve_right,
          parotid_gland_left, parotid_gland_right, submandibular_gland_right, submandibular_gland_left, nasopharynx,
          oropharynx, hypopharynx, nasal_cavity_right, nasal_cavity_left, auditory_canal_right, auditory_canal_left,
          soft_palate, hard_palate]

  totalsegmentator_head_muscles:
    description: Muscles of the jaw and the tongue in CT
    trainer: nnUNetTrainer_DASegOrd0_NoMirroring
    configuration: 3d_fullres_high
    zoom: [0.75, 0.75, 1.0]
    cropped_by: totalsegmentator_fastest
    cropped_to: [skull]
    networks:
      - folder: Dataset777_head_muscles_492subj
        release: v2.3.0-weights
        megabytes: 230
        structures: [masseter_right, masseter_left, temporalis_right, temporalis_left, lateral_pterygoid_right,
          lateral_pterygoid_left, medial_pterygoid_right, medial_pterygoid_left, tongue, digastric_right,
          digastric_left]

  totalsegmentator_headneck_bones_vessels:
    description: Small bones, cartilages and vessels of the head and neck in CT
    trainer: nnUNetTrainer_DASegOrd0_NoMirroring
    configuration: 3d_fullres_high
    zoom: [0.75, 0.75, 1.0]
    cropped_by: totalsegmentator_fastest
    cropped_to: &neck [clavicula_left, clavicula_right, vertebrae_C1, vertebrae_C5, vertebrae_T1, vertebrae_T4]
    networks:
      - folder: Dataset776_headneck_bones_vessels_492subj
        release: v2.3.0-weights
        megabytes: 231
        structures: [larynx_air, thyroid_cartilage, hyoid, cricoid_cartilage, zygomatic_arch_right, zygomatic_arch_left,
          styloid_process_right, styloid_process_left, internal_carotid_artery_right, internal_carotid_artery_left,
          internal_jugular_vein_right, internal_jugular_vein_left]

  totalsegmentator_headneck_muscles:
    description: Muscles of the neck in CT
    trainer: nnUNetTrainer_DASegOrd0_NoMirroring
    configuration: 3d_fullres_high
    zoom: [0.75, 0.75, 1.0]
    cropped_by: totalsegmentator_fastest
    cropped_to: *neck
    networks:
      - folder: Dataset778_headneck_muscles_part1_492subj
        release: v2.3.0-weights
        megabytes: 230
        structures: [sternocleidomastoid_right, sternocleidomastoid_left, superior_pharyngeal_constrictor,
          middle_pharyngeal_constrictor, inferior_pharyngeal_constrictor, trapezius_right, trapezius_left,
          platysma_right, platysma_left, levator_scapulae_right, levator_scapulae_left]
      - folder: Dataset779_headneck_muscles_part2_492subj
        release: v2.3.0-weights
        megabytes: 230
        structures: [anterior_scalene_right, anterior_scalene_left, middle_scalene_right, middle_scalene_left,
          posterior_scalene_right, posterior_scalene_left, sterno_thyroid_right, sterno_thyroid_left, thyrohyoid_right,
          thyrohyoid_left, prevertebral_right, prevertebral_left]

  totalsegmentator_oculomotor_muscles:
    description: The eyes, their muscles and the optic nerves in CT
    trainer: nnUNetTrainer_DASegOrd0_NoMirroring
    zoom: [0.47251562774181366, 0.47251562774181366, 0.8500002026557922]
    cropped_by: totalsegmentator_fastest
    cropped_to: [skull]
    networks:
      - folder: Dataset351_oculomotor_muscles_18subj
        release: v2.4.0-weights
        megabytes: 231
        structures: [skull, eyeball_right, lateral_rectus_muscle_right, superior_oblique_muscle_right,
          levator_palpebrae_superioris_right, superior_rectus_muscle_right, medial_rectus_muscle_left,
          inferior_oblique_muscle_right, inferior_rectus_muscle_right, optic_nerve_left, eyeball_left,
          lateral_rectus_muscle_left, superior_oblique_muscle_left, levator_palpebrae_superioris_left,
          superior_rectus_muscle_left, medial_rectus_muscle_right, inferior_oblique_muscle_left,
          inferior_rectus_muscle_left, optic_nerve_right]

  totalsegmentator_craniofacial_structures:
    description: The skull, the jaw, the teeth and the sinuses in CT
    trainer: nnUNetTrainer_DASegOrd0_NoMirroring
    zoom: [0.5, 0.5, 0.5]
    cropped_by: totalsegmentator_fastest
    cropped_to: [skull]
    networks:
      - folder: Dataset115_mandible
        release: v2.5.0-weights
        megabytes: 230
        structures: [mandible, teeth_lower, skull, head, sinus_maxillary, sinus_frontal, teeth_upper]

  totalsegmentator_teeth:
    description: Each tooth, the jaws and their canals in CT
    trainer: nnUNetTrainer_onlyMirror01
    configuration: 3d_lowres_high
    zoom: [0.5, 0.5, 0.5]
    cropped_by: totalsegmentator_craniofacial_structures
    cropped_to: [teeth_lower, teeth_upper]
    margin_mm: 10
    networks:
      - folder: Dataset113_ToothFairy3
        release: v2.5.0-weights
        megabytes: 232
        structures: [lower_jawbone, upper_jawbone, left_inferior_alveolar_canal, right_inferior_alveolar_canal,
          left_maxillary_sinus, right_maxillary_sinus, pharynx, bridge, crown, implant,
          upper_right_central_incisor_fdi11, upper_right_lateral_incisor_fdi12, upper_right_canine_fdi13,
          upper_right_first_premolar_fdi14, upper_right_second_premolar_fdi15, upper_right_first_molar_fdi16,
          upper_right_second_molar_fdi17, upper_right_third_molar_fdi18, upper_left_central_incisor_fdi21,
          upper_left_lateral_incisor_fdi22, upper_left_canine_fdi23, upper_left_first_premolar_fdi24,
          upper_left_second_premolar_fdi25, upper_left_first_molar_fdi26, upper_left_second_molar_fdi27,
          upper_left_third_molar_fdi28, lower_left_central_incisor_fdi31, lower_left_lateral_incisor_fdi32,
          lower_left_canine_fdi33, lower_left_first_premolar_fdi34, lower_left_second_premolar_fdi35,
          lower_left_first_molar_fdi36, lower_left_second_molar_fdi37, lower_left_third_molar_fdi38,
          lower_right_central_incisor_fdi41, lower_right_lateral_incisor_fdi42, lower_right_canine_fdi43,
          lower_right_first_premolar_fdi44, lower_right_second_premolar_fdi45, lower_right_first_molar_fdi46,
          lower_right_second_molar_fdi47, lower_right_third_molar_fdi48, left_mandibular_incisive_canal_fdi103,
          right_mandibular_incisive_canal_fdi104, lingual_canal, upper_right_central_incisor_pulp_fdi111,
          upper_right_lateral_incisor_pulp_fdi112, upper_right_canine_pulp_fdi113,
          upper_right_first_premolar_pulp_fdi114, upper_right_second_premolar_pulp_fdi115,
          upper_right_first_molar_pulp_fdi116, upper_right_second_molar_pulp_fdi117,
          upper_right_third_molar_pulp_fdi118, upper_left_central_incisor_pulp_fdi121,
          upper_left_lateral_incisor_pulp_fdi122, upper_left_canine_pulp_fdi123, upper_left_first_premolar_pulp_fdi124,
          upper_left_second_premolar_pulp_fdi125, upper_left_first_molar_pulp_fdi126,
          upper_left_second_molar_pulp_fdi127, upper_left_third_molar_pulp_fdi128,
          lower_left_central_incisor_pulp_fdi131, lower_left_lateral_incisor_pulp_fdi132, lower_left_canine_pulp_fdi133,
          lower_left_first_premolar_pulp_fdi134, lower_left_second_premolar_pulp_fdi135,
          lower_left_first_molar_pulp_fdi136, lower_left_second_molar_pulp_fdi137, lower_left_third_molar_pulp_fdi138,
          lower_right_central_incisor_pulp_fdi141, lower_right_lateral_incisor_pulp_fdi142,
          lower_right_canine_pulp_fdi143, lower_right_first_premolar_pulp_fdi144,
          lower_right_second_premolar_pulp_fdi145, lower_right_first_molar_pulp_fdi146,
          lower_right_second_molar_pulp_fdi147, lower_right_third_molar_pulp_fdi148]

  totalsegmentator_body_mr:
    description: The trunk and the limbs in MR, at 1.5 mm
    modality: MR
    trainer: nnUNetTrainer_DASegOrd0
    zoom: 1.5
    networks:
      - folder: Dataset597_mri_body_139subj
        release: v2.5.0-weights
        megabytes: 230
        structures: [body_trunc, body_extremities]

  totalsegmentator_body_mr_fast:
    description: The trunk and the limbs in MR, at 6 mm
    modality: MR
    trainer: nnUNetTrainer_DASegOrd0
    zoom: 6.0
    networks:
      - folder: Dataset598_mri_body_6mm_139subj
        release: v2.5.0-weights
        megabytes: 43
        structures: [body_trunc, body_extremities]

  totalsegmentator_vertebrae_mr:
    description: Each vertebra in MR
    modality: MR
    trainer: nnUNetTrainer_DASegOrd0_NoMirroring
    zoom: 1.5
    networks:
      - folder: Dataset756_mri_vertebrae_1076subj
        release: v2.5.0-weights
        megabytes: 231
        structures: [sacrum, vertebrae_L5, vertebrae_L4, vertebrae_L3, vertebrae_L2, vertebrae_L1, vertebrae_T12,
          vertebrae_T11, vertebrae_T10, vertebrae_T9, vertebrae_T8, vertebrae_T7, vertebrae_T6, vertebrae_T5,
          vertebrae_T4, vertebrae_T3, vertebrae_T2, vertebrae_T1, vertebrae_C7, vertebrae_C6, vertebrae_C5,
          vertebrae_C4, vertebrae_C3, vertebrae_C2, vertebrae_C1]

  totalsegmentator_liver_segments_mr:
    description: The segments of the liver in MR
    modality: MR
    trainer: nnUNetTrainer_DASegOrd0_NoMirroring
    zoom: [1.1250001788139343, 1.1875, 3.0]
    cropped_by: totalsegmentator_mr_fast
    cropped_to: [liver]
    networks:
      - folder: Dataset576_mri_liver_segments_120subj
        release: v2.5.0-weights
        megabytes: 230
        structures: *liver_segments

  totalsegmentator_liver_lesions_mr:
    description: Lesions of the liver in MR
    modality: MR
    trainer: nnUNetTrainer_DASegOrd0
    zoom: [0.8603515625, 0.857421875, 1.0]
    cropped_by: totalsegmentator_mr_fast
    cropped_to: [liver]
    networks:
      - folder: Dataset589_ct_mri_liver_lesions_750subj
        release: v2.5.0-weights
        megabytes: 231
        structures: [liver_lesions]

  totalsegmentator_brain_aneurysm:
    description: Aneurysms of the brain, in time-of-flight MR only
    modality: MR
    licence: CC-BY-NC-4.0
    trainer: nnUNetTrainerDiceTopK10Loss_2000epochs
    folds: []
    zoom: [0.390625, 0.390625, 0.5000016391277313]
    networks:
      - folder: Dataset615_MAXIMUS
        release: v2.5.0-weights
        megabytes: 1169
        structures: [brain_aneurysm]

# A message quotes each of these reasons.
left_out:
  its weights need a licence from its authors:
    [heartchambers_highres, appendicular_bones, appendicular_bones_mr, tissue_types, tissue_types_mr, tissue_4_types,
     face, face_mr, brain_structures, thigh_shoulder_muscles, thigh_shoulder_muscles_mr, coronary_arteries,
     coronary_arteries_legacy, aortic_sinuses, renal_arteries, aorta_annulus, aortic_dissection,
     pulmonary_artery_landmarks]
  TotalSegmentator corrects its mask with code of its own:
    [body, body_fast, vertebrae_pp, vertebrae_pp_refined]
  it is cropped to a mask that TotalSegmentator corrects with code of its own:
    [abdominal_muscles]
  its weights have not been released:
    [highres_test, test]
