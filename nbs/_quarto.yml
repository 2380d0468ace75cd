project:
  type: website
  output-dir: _docs

filters: [filters.lua]

format:
  html:
    theme: [cosmo, styles.scss]
    toc: true
    tbl-colwidths: false
    html-table-processing: none
    grid:
      sidebar-width: 280px
      body-width: 900px
      margin-width: 200px

website:
  title: fastai_memrecover
  page-navigation: true
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating
    collapse-level: 2
    contents:
      - text: Overview
        href: index.ipynb
      - out_of_memory.ipynb
      - section: Tutorials
        contents: "tutorials/*.ipynb"
      - guarantees.ipynb
      - benchmarks.ipynb
      - section: Reference
        contents:
          - reference/names.ipynb
          - reference/oom_backoff.ipynb
          - reference/clean_up.ipynb
          - reference/half_precision.ipynb
          - reference/memory_monitor.ipynb
          - reference/free_memory.ipynb
          - reference/memory_report.ipynb
          - reference/limit_memory.ipynb
          - reference/convert_to_half.ipynb
          - reference/extension.ipynb
      - CHANGELOG.md
      - text: "---"
      - CONTRIBUTING.md
      - section: Internals
        contents:
          - demo.ipynb
          - conversion.ipynb
          - extension.ipynb
          - section: callbacks
            contents: "callbacks/*.ipynb"
          - section: learner
            contents: "learner/*.ipynb"
          - section: diagnose
            contents: "diagnose/*.ipynb"
          - section: precision
            contents: "precision/*.ipynb"
          - section: plan
            contents: "plan/*.ipynb"
          - section: measure
            contents: "measure/*.ipynb"
          - section: execute
            contents: "execute/*.ipynb"
          - section: paging
            contents: "paging/*.ipynb"
          - section: snapshot
            contents: "snapshot/*.ipynb"
          - section: core
            contents: "core/*.ipynb"
