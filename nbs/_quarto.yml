project:
  type: website
  output-dir: _docs

filters: [filters.lua]

format:
  html:
    theme: [cosmo, styles.scss]
    toc: true
    code-overflow: wrap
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
      - demo.ipynb
      - benchmarks.ipynb
      - section: Reference
        contents:
          - reference.ipynb
          - callbacks/backoff.ipynb
          - callbacks/cleanup.ipynb
          - callbacks/half.ipynb
          - callbacks/monitor.ipynb
          - diagnose/report.ipynb
          - conversion.ipynb
          - extension.ipynb
      - CHANGELOG.md
      - text: "---"
      - CONTRIBUTING.md
      - section: Internals
        contents:
          - section: callbacks
            contents:
              - callbacks/batch.ipynb
              - callbacks/backoff_strategy.ipynb
              - callbacks/half_strategy.ipynb
              - callbacks/guard.ipynb
              - callbacks/distributed.ipynb
              - callbacks/messages.ipynb
          - section: learner
            contents: "learner/*.ipynb"
          - section: diagnose
            contents: [diagnose/holders.ipynb, diagnose/card.ipynb]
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
