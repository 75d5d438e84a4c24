from ensemblectl.main import main

main(prog_name="ensemblectl")
